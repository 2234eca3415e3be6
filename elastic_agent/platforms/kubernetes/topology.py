"""Finds a pod's failure domain in the labels of its node."""

import contextlib
from concurrent import futures
from functools import partial

from elastic_agent.platforms.kubernetes.api import ApiError
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.runtime.threads import in_thread

# Racks and leaf switches, and last the zone.
LABELS = (
    "oci.oraclecloud.com/host.rack_id",
    "cloud.google.com/gce-topology-subblock",
    "topology.k8s.aws/network-node-layer-4",
    "topology.k8s.aws/network-node-layer-3",
    "fabric.topograph.run/tier-0",
    "network.topology.nvidia.com/leaf",
    "topology.kubernetes.io/zone",
)
NODE_WAIT = 2.0


def domain_of(pod: Pod, timeout: float = NODE_WAIT) -> str:
    """Return the value of the first of `LABELS` that the pod's node has, or "".

    The API server is asked only if it has just answered about the pod, and only once.
    """
    if not pod.node:
        return ""
    # From version 1.35, Kubernetes copies the node's zone to the pod.
    labels = dict(pod.manifest["metadata"].get("labels", {}))
    with contextlib.suppress(ApiError, futures.TimeoutError):
        node = in_thread(partial(pod.api.node, pod.node)).result(timeout)
        labels |= node["metadata"].get("labels", {})
    return next((str(labels[name]) for name in LABELS if labels.get(name)), "")
