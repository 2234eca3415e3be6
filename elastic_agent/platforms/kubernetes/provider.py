"""The provider `kubernetes`. A controller re-creates pods, so this only steers and deletes."""

import logging
import re
from collections.abc import Sequence, Set
from functools import partial

import tenacity

from elastic_agent.platforms.kubernetes import affinity
from elastic_agent.platforms.kubernetes.api import ApiError
from elastic_agent.platforms.kubernetes.fences import Fences
from elastic_agent.platforms.kubernetes.pod import Pod, parse_handle
from elastic_agent.platforms.kubernetes.stuck_pods import StuckPods
from elastic_agent.platforms.kubernetes.workload import PYTORCH_JOB
from elastic_agent.process.threads import in_thread
from rendezvous.records.job import Job
from rendezvous.records.nodes import Request
from rendezvous.util.text import abridged

log = logging.getLogger(__name__)

_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


class KubernetesProvider:
    def __init__(self, pod: Pod, job_id: str) -> None:
        assert pod.job
        self._pod, self._api, self._job = pod, pod.api, pod.job
        self._stuck_pods = StuckPods(pod)
        has_templates = pod.job.kind is PYTORCH_JOB
        self._keep_off = self._patch_templates if has_templates else Fences(pod, job_id).keep_at

    async def avoid(self, nodes: Sequence[str]) -> None:
        await in_thread(partial(self._avoid, set(filter(_NODE_NAME.fullmatch, nodes))))

    async def fulfil(self, job: Job, request: Request) -> None:
        """Delete the agent's pod by force, as one on a dead node never finishes terminating.

        That is safe because its workers are gone, or can no longer join a round.
        """
        name, uid, _ = parse_handle(request.handle)
        if request.evict and uid:
            await in_thread(partial(self._evict, name, uid))
            log.info("pod %s has been deleted, to be re-created.", name)

    def _avoid(self, nodes: Set[str]) -> None:
        if self._keep_off(nodes):
            log.info("new pods are now kept off %s.", abridged(sorted(nodes)) or "no node")
        self._stuck_pods.delete(nodes)

    def _evict(self, name: str, uid: str) -> None:
        # The sides of a split job take each other for lost, and only one may act on that.
        own = self._pod
        if uid != own.uid and self._api.pod(own.name)["metadata"]["uid"] != own.uid:
            raise ApiError("this agent's own pod has been replaced, so it deletes no other")
        self._api.delete_pod(name, uid)

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.status == 409),
        wait=tenacity.wait_random(0, 0.2),
        stop=tenacity.stop_after_attempt(20),
        reraise=True,
    )
    def _patch_templates(self, nodes: Set[str]) -> bool:
        if patch := affinity.patch_for(self._api.job(self._job), nodes):
            self._api.patch_job(self._job, patch)
        return bool(patch)
