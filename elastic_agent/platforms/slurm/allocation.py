"""The `Allocation` of a Slurm job step."""

import asyncio
import contextlib
import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Set
from functools import partial
from pathlib import Path

from elastic_agent.platforms.allocation import ExitContext
from elastic_agent.platforms.slurm import batch_host, commands, requeue
from elastic_agent.platforms.slurm.commands import JobState
from elastic_agent.platforms.slurm.fresh_starts import MOST_FRESH_STARTS, FreshStarts
from elastic_agent.platforms.slurm.helpers import HelperJobs, running_parent
from elastic_agent.platforms.slurm.output_files import OutputFiles
from elastic_agent.platforms.slurm.step import JobStep
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.process.threads import in_thread
from rendezvous.arbiter.arbiter import Leadership
from rendezvous.arbiter.drains import apply_drains
from rendezvous.core.allocation import nodes_to_give_back
from rendezvous.errors import ProviderError
from rendezvous.member.member import Member
from rendezvous.records.faults import AllocationEnd
from rendezvous.records.nodes import NodeRecord
from rendezvous.util.aio import forever, now
from rendezvous.util.optional import optional
from rendezvous.util.text import abridged, counted

log = logging.getLogger(__name__)

NAME = "Slurm"
# Only the arbiter and helpers ask this often, so the controller's load does not grow with the job.
ASK_EVERY = 10.0
# The job is stopped this long, and the workers' grace, before its time limit.
REQUEUE_MARGIN = 60.0
# The stop also allows for this many of the longest save, as one save may already be under way.
SAVES_AHEAD = 2
# Of Slurm's KillWait, the agents keep this much to agree on the stop and to write the verdict.
KILL_MARGIN = 5.0
HELPERS_LEAVE_WITHIN = 3.0


class SlurmAllocation:
    def __init__(
        self,
        step: JobStep,
        size: int,
        policy: RestartPolicy,
        helpers: HelperJobs | None,
        *,
        is_managed: bool,
    ) -> None:
        self._step, self._size, self._policy = step, size, policy
        self._helpers, self._output_files = helpers, OutputFiles(step)
        self.agents, self.is_managed = step.tasks, is_managed
        self.longest_grace = math.inf
        self._state: JobState | None = None  # as it was last read
        self._leadership: Leadership | None = None
        self._problems: set[str] = set()  # that have been logged

    async def end(self) -> AllocationEnd | None:
        with self._tolerating("ask why this agent was signalled"):
            state = await self._read_state()
            if state.requeues > self._step.requeues:
                reason, goes_on = "Slurm has requeued it", True
            elif state.is_being_preempted:
                # Slurm itself does not requeue a job that ends within its time of grace.
                reason, goes_on = "Slurm is preempting it", True
            elif state.is_running:
                return None
            elif state.time_left <= 0:
                reason, goes_on = "it has reached its time limit in Slurm", True
            else:
                reason, goes_on = "it was cancelled in Slurm", False
            grace = None if math.isinf(self.longest_grace) else self.longest_grace
            return AllocationEnd(
                reason=reason,
                requeue=goes_on,
                is_signalled=True,
                is_time_limit=state.time_left <= 0,
                grace=grace,
            )
        return None

    async def watch(self, leave: Callable[[AllocationEnd | None], None], member: Member) -> None:
        """Each agent knows when to stop, so that an outage of etcd cannot make the job late."""
        settings: dict[str, str] = {}
        with self._tolerating("read KillWait"):
            settings = await in_thread(commands.settings)
            self.longest_grace = _less(float(settings["KillWait"]), KILL_MARGIN)
        if self.is_managed:
            self._output_files.find(settings)
        limit = ends_at = math.inf

        def stop_at() -> float:
            margin = self._policy.timeouts.stop_grace + REQUEUE_MARGIN
            margin += SAVES_AHEAD * member.job.state.save_seconds
            return ends_at - min(margin, limit / 2)

        while self.is_managed and not member.job.verdict:
            if self._step.helper_id and await self._has_lost_parent():
                log.warning("job %s has ended, and this helper job ends with it.", self._step.job)
                leave(None)
                return
            # The limit may have been changed, in either direction.
            if member.is_arbiter or self._state is None or now() >= stop_at():
                with self._tolerating("read the time limit"):
                    state = await self._read_state()
                    limit, ends_at = state.time_limit, now() + state.time_left
            if now() >= stop_at():
                log.warning("the job's time limit is near.")
                grace = round(_less(max(0, ends_at - now()), REQUEUE_MARGIN / 2))
                reason = "its time limit in Slurm is near"
                leave(AllocationEnd(reason=reason, requeue=True, is_time_limit=True, grace=grace))
                return
            await asyncio.sleep(min(ASK_EVERY, stop_at() - now()))

    async def watch_nodes(self, leadership: Leadership) -> None:
        self._leadership = leadership
        if self.is_managed:
            await optional("watching for drained nodes", self._watch_nodes(leadership))
        await forever()

    def finish(self, exit_context: ExitContext) -> None:
        step, end = self._step, exit_context.end
        has_succeeded = bool(exit_context.verdict and exit_context.verdict.succeeded)
        if has_succeeded and (exit_context.was_arbiter or step.task == 0):
            self._note_success()
        if self._helpers and (exit_context.verdict or end):
            with self._tolerating("cancel the helper jobs"):
                timeout = 0 if end else HELPERS_LEAVE_WITHIN
                self._helpers.close(is_arbiter=exit_context.was_arbiter, timeout=timeout)
        wants_requeue = end and end.requeue and self.is_managed and not has_succeeded
        if end and wants_requeue and self._may_requeue(exit_context):
            self._output_files.keep(of_all_nodes=False)
            if exit_context.was_arbiter or requeue.wait_for_turn(
                step, is_urgent=exit_context.was_signalled
            ):
                # Slurm itself keeps jobs off a node that it has drained, until it is mended.
                bad = [one.node for one in exit_context.exclusions if one.ordered_by != NAME]
                self._output_files.keep(of_all_nodes=True)
                self._output_files.remove_lists()
                requeue.requeue(step, end.reason, bad)
        elif exit_context.was_arbiter and (exit_context.verdict or end):
            self._output_files.remove_lists()
            if not wants_requeue:  # The standbys must come to the same refusal.
                FreshStarts(step).remove()
            if not exit_context.was_signalled:
                self._end_job_if_no_script_will()

    async def _read_state(self) -> JobState:
        self._state = await in_thread(partial(commands.job_state, self._step.reference))
        return self._state

    async def _has_lost_parent(self) -> bool:
        with self._tolerating("ask for this helper's parent"):
            return await in_thread(partial(running_parent, self._step)) is None
        return False

    async def _watch_nodes(self, leadership: Leadership) -> None:
        await leadership.roster.changed.until(
            lambda: leadership.job and not leadership.job.resumed_at
        )
        while True:
            with self._tolerating("ask for drained nodes"):
                await apply_drains(leadership, await in_thread(commands.drained_nodes), NAME)
            job = leadership.job
            if self._helpers and job and (nodes := nodes_to_give_back(leadership.roster.gang(job))):
                with self._tolerating("give bad nodes back"):
                    await in_thread(partial(self._give_back, nodes))
            await asyncio.sleep(ASK_EVERY)

    def _give_back(self, nodes: Set[str]) -> None:
        """Slurm lets no job give up its batch host."""
        job = self._step.reference
        state = commands.job_state(job)
        held = commands.node_names(state.node_list)
        bad = [node for node in held if node in nodes and node != state.batch_host]
        if bad and state.is_running and state.batch_host in held:
            rest = ",".join(node for node in held if node not in bad)
            log.info("giving %s back to Slurm.", abridged(bad))
            with tempfile.TemporaryDirectory() as folder:  # for the scripts that scontrol may write
                commands.run("scontrol", "update", f"JobId={job}", f"NodeList={rest}", cwd=folder)

    def _may_requeue(self, exit_context: ExitContext) -> bool:
        step, most = self._step, self._policy.max_requeues
        if self._state and not self._state.may_be_requeued:
            why = "Slurm requeues only a batch job that has `#SBATCH --requeue`"
        elif most is not None and step.requeues >= most:
            why = f"it has had {counted(step.requeues, 'requeue')}. Raise the policy's max_requeues"
        elif self._count_fresh_starts(exit_context) >= MOST_FRESH_STARTS:
            why = (
                f"it has started from step 0 after each of its last {MOST_FRESH_STARTS} time "
                "limits, so it would never finish. Have the script save and resume, as a State "
                "with a checkpoint_dir does, or raise the time limit"
            )
        else:
            return True
        log.error("the job is not requeued: %s.", why)
        return False

    def _count_fresh_starts(self, exit_context: ExitContext) -> int:
        may_requeue = exit_context.was_arbiter or self._step.task in range(requeue.STANDBYS)
        if not (may_requeue and exit_context.end and exit_context.end.is_time_limit):
            return 0
        return FreshStarts(self._step).count_at_time_limit(
            began_at_step_0=exit_context.began_at_step_0
        )

    def _note_success(self) -> None:
        """srun exits with the worst code of all its tasks, those that were replaced included."""
        if self.is_managed and (self._step.tasks > self._size or self._helpers):
            try:
                Path(self._step.success_file).touch()
            except OSError as error:
                log.warning("cannot tell the batch script of the success: %s.", error)

    def _end_job_if_no_script_will(self) -> None:
        if not self.is_managed and self._step.tasks >= 2 * self._size:
            return  # The step could hold a second gang, which may still be training.
        records = self._leadership.roster.all(NodeRecord) if self._leadership else {}
        present = {node for node, record in records.items() if record.last_seen is None}
        with self._tolerating("see to it that the job ends"):
            batch_host.end_job_if_lost(self._step, {self._step.node, *present})

    @contextlib.contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        """A job that is not managed may well run in a container that lacks Slurm's commands."""
        try:
            yield
        except ProviderError as error:
            if self.is_managed and what not in self._problems:
                log.warning("cannot %s: %s.", what, error)
            self._problems.add(what)


def _less(seconds: float, margin: float) -> float:
    """A margin takes at most half of a short time."""
    return max(seconds - margin, seconds / 2)
