"""The provider `kubernetes`. The operator re-creates pods, so this only steers and deletes."""

import logging
import re
import time
from collections.abc import Sequence
from functools import partial

import tenacity

from elastic_agent.platforms.kubernetes import affinity
from elastic_agent.platforms.kubernetes.api import ApiError, Json
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.process.threads import in_thread
from rendezvous.records import Job, Request
from rendezvous.util.text import abridged

log = logging.getLogger(__name__)

# A pod that is still terminating this long after its grace period is on a node that is gone.
STUCK_AFTER = 15.0

_JOB_LABEL = "training.kubeflow.org/job-name"
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


class KubernetesProvider:
    def __init__(self, pod: Pod) -> None:
        assert pod.job
        self._api, self._job, self._job_uid = pod.api, pod.job, pod.job_uid
        self._terminating: dict[str, float] = {}  # by UID: when it was first seen so

    async def avoid(self, nodes: Sequence[str]) -> None:
        await in_thread(partial(self._avoid, set(filter(_NODE_NAME.fullmatch, nodes))))

    async def fulfil(self, job: Job, request: Request) -> None:
        """Delete the agent's pod by force, as one on a dead node never finishes terminating.

        That is safe because its workers are gone, or can no longer join a round.
        """
        name, _, uid = request.handle.partition("/")
        if request.evict and uid:
            await in_thread(partial(self._api.delete_pod, name, uid))
            log.info("pod %s has been deleted, for the operator to re-create.", name)

    def _avoid(self, nodes: set[str]) -> None:
        self._patch(nodes)
        pods = self._api.pods(f"{_JOB_LABEL}={self._job}")
        ending = [pod["metadata"]["uid"] for pod in pods if "deletionTimestamp" in pod["metadata"]]
        self._terminating = {uid: self._terminating.get(uid, time.monotonic()) for uid in ending}
        for pod in pods:
            if why := self._why_delete(pod, nodes):
                self._api.delete_pod(pod["metadata"]["name"], pod["metadata"]["uid"])
                log.info("pod %s has been deleted: %s.", pod["metadata"]["name"], why)

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.status == 409),
        wait=tenacity.wait_random(0, 0.2),
        stop=tenacity.stop_after_attempt(20),
        reraise=True,
    )
    def _patch(self, nodes: set[str]) -> None:
        job = self._api.job(self._job)
        if self._job_uid not in (None, job["metadata"]["uid"]):
            raise ApiError(f"the PyTorchJob {self._job} is no longer the one that this pod is of")
        if patch := affinity.patch_for(job, nodes):
            self._api.patch_job(self._job, patch)
            log.info("new pods are now kept off %s.", abridged(sorted(nodes)) or "no node")

    def _why_delete(self, pod: Json, nodes: set[str]) -> str | None:
        metadata = pod["metadata"]
        if since := self._terminating.get(metadata["uid"]):
            limit = metadata.get("deletionGracePeriodSeconds", 30) + STUCK_AFTER
            return "it was stuck, terminating" if time.monotonic() - since > limit else None
        if not pod["spec"].get("nodeName") and affinity.avoided_by(pod) - nodes:
            return "it had no node, and may now have one that it was kept off"
        return None
