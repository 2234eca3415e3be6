"""Shows the agent's state in torch's types: its `WorkerGroup`, and the `RunResult` of a job."""

from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.agent.server.api import WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from elastic_agent.reporting import report
from elastic_agent.workers import Assignment, Launcher, WorkerExit, Workers
from rendezvous.records.job import Job


class GroupUpdater:
    """A launcher that keeps torch's `WorkerGroup` up to date."""

    def __init__(self, launcher: Launcher, group: WorkerGroup) -> None:
        self._launcher, self._group = launcher, group
        self.restarts: int | None = None  # of the last round that it started

    async def start(
        self, assignment: Assignment, on_ending: Callable[[WorkerExit], None]
    ) -> Workers:
        group: Any = self._group  # torch leaves its fields untyped
        each = group.spec.local_world_size
        self.restarts = assignment.restarts
        group.group_rank, group.group_world_size = assignment.seat, assignment.size
        group.master_addr, group.master_port = assignment.master.address, assignment.master.port
        for worker in group.workers:
            worker.global_rank = assignment.seat * each + worker.local_rank
            worker.role_rank = assignment.role_index * each + worker.local_rank
            worker.world_size = assignment.size * each
            worker.role_world_size = assignment.role_size * each
        group.state = WorkerState.HEALTHY
        return await self._launcher.start(assignment, on_ending)

    async def stop_parked(self, unless_in: Assignment | None = None) -> bool:
        return await self._launcher.stop_parked(unless_in)


def failures_of(job: Job) -> dict[int, ProcessFailure]:
    """Return a failed job's cause, keyed by its rank, which may be on another node."""
    cause, each = job.cause, job.spec.workers_per_seat
    rank = 0 if cause is None else cause.seat * each if cause.rank is None else cause.rank
    code = 1 if cause is None else -cause.signal if cause.signal else cause.exit_code or 1
    failure = ProcessFailure(local_rank=rank % each, pid=0, exitcode=1, error_file="")
    # The constructor rejects a signal that has no name, so the code is set afterwards.
    failure.exitcode = code
    failure.message = "\n".join(report.final_report(job, ()))
    return {rank: failure}
