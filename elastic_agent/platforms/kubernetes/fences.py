"""Keeping a job's pods off nodes when its template cannot be changed.

A fence pod sits on the bad node and does nothing. It has an anti-affinity against the job's pods,
which the scheduler honours when it places those.
"""

import hashlib
from collections.abc import Set

from elastic_agent.platforms.kubernetes.api import Json, has_ended
from elastic_agent.platforms.kubernetes.pod import Pod

LABEL = "torchrun-resilient/fence"
_RESOURCES = {"cpu": "10m", "memory": "16Mi"}


class Fences:
    def __init__(self, pod: Pod, job_id: str) -> None:
        assert pod.job
        self._pod, self._job, self._api = pod, pod.job, pod.api
        self._ours = _digest(f"{pod.job.uid}/{job_id}")

    def keep_at(self, nodes: Set[str]) -> bool:
        """Keep fences on exactly these nodes. Return whether anything changed. This blocks."""
        fenced, has_changed = set(), False
        for fence in self._api.pods(f"{LABEL}={self._ours}"):
            metadata, node = fence["metadata"], fence["spec"]["nodeName"]
            # The scheduler ignores a pod that has ended, such as one that its kubelet refused.
            if node in nodes and not has_ended(fence) and "deletionTimestamp" not in metadata:
                fenced.add(node)
            else:
                self._api.delete_pod(metadata["name"], metadata["uid"])
                has_changed = True
        for node in sorted(nodes - fenced):
            self._api.create_pod(self._fence(node))
        return has_changed or nodes != fenced

    def _fence(self, node: str) -> Json:
        """A fence uses the job's image, which the node already has and the cluster allows."""
        job, kind, spec = self._job, self._job.kind, self._pod.manifest["spec"]
        [own, *_] = spec["containers"]
        container = {
            "name": "fence",
            "command": ["sleep", "infinity"],
            "resources": {"requests": _RESOURCES, "limits": _RESOURCES},
            **_part(own, "image", "securityContext"),
        }
        term = {
            "labelSelector": {"matchLabels": {kind.label: job.name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": f"{job.name[:40].rstrip('-.')}-fence-{_digest(self._ours + node)}",
                "labels": {LABEL: self._ours},
                "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
                "ownerReferences": [job.as_owner],
            },
            "spec": {
                "nodeName": node,
                "containers": [container],
                "affinity": {
                    "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
                },
                "tolerations": [{"operator": "Exists"}],  # or a dead node's taints would evict it
                "automountServiceAccountToken": False,
                "terminationGracePeriodSeconds": 0,
                **_part(spec, "priorityClassName"),  # or the job's pods would preempt it
                **_part(spec, "serviceAccountName", "imagePullSecrets", "securityContext"),
            },
        }


def _part(whole: Json, *keys: str) -> Json:
    return {key: whole[key] for key in keys if key in whole}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
