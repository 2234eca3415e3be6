"""The `Scheduler` of a job on Kubernetes."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from elastic_agent.platforms.kubernetes import endings
from elastic_agent.platforms.kubernetes.api import ApiError, Json, unless_changed
from elastic_agent.platforms.kubernetes.fences import Fences
from elastic_agent.platforms.kubernetes.pod import Pod, parse_handle
from elastic_agent.platforms.kubernetes.stuck_pods import StuckPods
from elastic_agent.platforms.kubernetes.workload import PYTORCH_JOB
from elastic_agent.process.threads import in_thread
from rendezvous.embedded.job_copy import JobCopy
from rendezvous.errors import RecordError
from rendezvous.records.agents import Seat
from rendezvous.util.aio import now

COPY = "torchrun-resilient/record"  # an annotation on the job
LOOK_EVERY = 0.25


class KubernetesScheduler:
    def __init__(self, pod: Pod, job_id: str) -> None:
        assert pod.job
        self._api, self._job = pod.api, pod.job
        self._stuck_pods, self._fences = StuckPods(pod), Fences(pod, job_id)

    async def is_suspended(self) -> bool:
        spec = (await in_thread(partial(self._api.job, self._job)))["spec"]
        return bool(spec.get("suspend") or spec.get("runPolicy", {}).get("suspend"))

    async def out_of_memory(self, seats: Sequence[Seat], timeout: float) -> dict[str, str]:
        deadline = now() + timeout
        while True:
            found = await in_thread(partial(self._endings, seats, reads_events=True))
            if len(found) == len(seats) or now() >= deadline:
                return {agent: evidence for agent, evidence in found.items() if evidence}
            await asyncio.sleep(LOOK_EVERY)

    async def ended(self, seats: Sequence[Seat]) -> list[Seat]:
        found = await in_thread(partial(self._endings, seats, reads_events=False))
        return [seat for seat in seats if seat.agent in found]

    async def remove_stuck_agents(self) -> None:
        await in_thread(partial(self._stuck_pods.delete, None))

    async def load_copy(self) -> JobCopy | None:
        metadata = (await in_thread(partial(self._api.job, self._job)))["metadata"]
        text = metadata.get("annotations", {}).get(COPY)
        try:
            return JobCopy.decode(COPY, text.encode()) if text else None
        except RecordError:
            raise ApiError(f"the annotation {COPY} of {self._job} cannot be read") from None

    async def save_copy(self, copy: JobCopy) -> None:
        # With the UID, the patch fails if another job has taken the name.
        metadata = {"uid": self._job.uid, "annotations": {COPY: copy.encode().decode()}}
        await in_thread(partial(self._api.patch_job, self._job, {"metadata": metadata}))

    async def clean_up(self) -> None:
        if self._job.kind is not PYTORCH_JOB:
            await in_thread(partial(self._fences.keep_at, set()))

    def _endings(self, seats: Sequence[Seat], *, reads_events: bool) -> dict[str, str]:
        """The agents that have ended, each with the evidence if it was for lack of memory."""
        pods = {pod["metadata"]["name"]: pod for pod in self._pods_of(seats)}
        found, gone = {}, {}
        for seat in seats:
            name, uid, restarts = parse_handle(seat.handle)
            if (pod := pods.get(name)) is None or pod["metadata"]["uid"] != uid:
                found[seat.agent], gone[seat.agent] = "", name
            elif (reasons := endings.reasons(pod, restarts)) is not None:
                found[seat.agent] = endings.OOM_KILLED if "OOMKilled" in reasons else ""
        if gone and reads_events and self._job.kind is PYTORCH_JOB:
            events = self._api.events(f"involvedObject.uid={self._job.uid},reason=ExitedWithCode")
            for agent, name in gone.items():
                if endings.was_killed(name, events, pods.get(name), time.time()):
                    found[agent] = endings.KILLED
        return found

    def _pods_of(self, seats: Sequence[Seat]) -> list[Json]:
        """The restart waits for this, so one lost seat does not cost a list of the job's N pods."""
        if len(seats) == 1 and (name := parse_handle(seats[0].handle)[0]):
            with unless_changed():
                return [self._api.pod(name)]
            return []
        return self._api.pods(self._job.selector)
