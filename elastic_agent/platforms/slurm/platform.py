"""The platforms for an agent in a Slurm job, and for one that is a task of a job step."""

import asyncio
import contextlib
import logging
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

from elastic_agent.platforms.plain import ExitContext, Platform
from elastic_agent.platforms.slurm import advice, batch_host, commands, job_key, requeue, topology
from elastic_agent.platforms.slurm.commands import JobState
from elastic_agent.platforms.slurm.fresh_starts import MOST_FRESH_STARTS, FreshStarts
from elastic_agent.platforms.slurm.helpers import HelperJobs, running_parent
from elastic_agent.platforms.slurm.output_files import OutputFiles
from elastic_agent.platforms.slurm.step import HELPER_PEER, JobStep, requeues_in
from elastic_agent.policy.fields import ProviderName
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.process.threads import in_thread
from rendezvous.arbiter.arbiter import Leadership
from rendezvous.arbiter.drains import apply_drains
from rendezvous.core.allocation import nodes_to_give_back
from rendezvous.errors import ProviderError, UsageError
from rendezvous.job_key import JobKey
from rendezvous.member.member import Member
from rendezvous.records.faults import AllocationEnd
from rendezvous.records.job import Job
from rendezvous.records.nodes import NodeRecord, Request
from rendezvous.settings import JoinRequest
from rendezvous.util.aio import forever, now
from rendezvous.util.net import join_host_port
from rendezvous.util.optional import optional
from rendezvous.util.text import counted

log = logging.getLogger(__name__)

NAME = "Slurm"
# Jobs may share a node, so each step has a port of its own. `free_port` picks none of these.
ETCD_PORTS = range(10300, 20000)
PORTS_BETWEEN_STEPS = 1009
PEERS = 4
# At the launch all agents ask the controller at once, which may overload it for a while.
LAUNCH_WAIT = 120.0
# Only the arbiter and helpers poll, so the controller's load does not grow with the job.
ASK_EVERY = 10.0
# A managed job begins to stop this long, plus the workers' grace, before its time limit.
REQUEUE_MARGIN = 60.0
# The stop also allows time for this many of the longest save, as one may already be under way.
SAVES_AHEAD = 2
# The part of Slurm's KillWait that the agents keep to agree on the stop and write the verdict.
KILL_MARGIN = 5.0
HELPERS_LEAVE_WITHIN = 3.0


class Slurm(Platform):
    """An agent that a batch script or a shell has started directly, outside any step."""

    starter: str | None = None
    # Nothing re-creates an agent under Slurm, and srun may end the whole step when one exits.
    idles_when_excluded = True

    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(environ)
        self.queued_as = f"slurm-{environ['SLURM_JOB_ID']}.{environ.get('SLURM_STEP_ID', 'batch')}"
        self.requeues = requeues_in(environ)
        self.submission = f"{self.queued_as}.{self.requeues}"

    def job_key(self, *, is_needed: bool) -> JobKey | None:
        # The batch script may start one agent itself, outside any step, and the others with srun.
        folder = self._environ.get("SLURM_SUBMIT_DIR")
        key = job_key.read_or_make(folder) if folder else None
        return key or super().job_key(is_needed=is_needed)

    def _default_failure_domain(self) -> str:
        return topology.leaf_of(self._environ)


class SlurmTask(Slurm):
    """An agent that srun has started, or that of a helper job, which counts as part of the step."""

    def __init__(self, environ: Mapping[str, str], step: JobStep) -> None:
        super().__init__(environ)
        self._step, self._output_files = step, OutputFiles(step)
        self._helpers: HelperJobs | None = None
        self._first_address: str | None = None  # of the embedded etcd, unless a flag names it
        self._state: JobState | None = None  # as it was last read
        self._leadership: Leadership | None = None
        self._logged_problems: set[str] = set()
        self.is_helper, self.idles_when_excluded = bool(step.helper_id), not step.helper_id
        self.starter, self.code_folder = step.helper_id or f"task {step.task}", step.folder
        if step.nodes > 1:
            self.fallback_output = os.path.join(step.folder, f"slurm-{step.job}-{step.node}.out")

    def configure(
        self, policy: Callable[[], RestartPolicy], *, has_auto_size: bool = False
    ) -> None:
        step = self._step
        self.may_start_spares = policy().placement.provider == "slurm"
        self.is_managed = has_auto_size or self.may_start_spares
        if not self.is_managed:
            return
        # Slurm numbers steps from 0 again after a requeue, so this id stays the same.
        self.job_id = self.queued_as.removesuffix(".0")
        if step.tasks != step.nodes:
            raise UsageError(
                f"this step has {step.tasks} tasks on {step.nodes} nodes, and each task is an "
                "agent that starts all of a node's workers. Give srun --ntasks-per-node=1."
            )
        if self.may_start_spares and any(r.action == "recreate_all" for r in policy().rules):
            raise UsageError(
                "the policy's action recreate_all ends every agent, and helper jobs end with the "
                "agents of their parent. Use restart, or another provider."
            )
        if step.task == 0:
            with contextlib.suppress(OSError):  # An earlier allocation may have left it.
                os.remove(step.success_file)
        with contextlib.suppress(ProviderError):
            if self.is_helper and running_parent(step) is None:
                raise UsageError(f"job {step.job} has ended, so this helper job is not needed.")

    def prepare(self, request: JoinRequest, policy: RestartPolicy) -> None:
        super().prepare(request, policy)
        # If the user has named the submission, the gang may span several Slurm jobs.
        if self.is_managed or request.settings.submission == self.submission:
            self.allocated = self._step.tasks
        if self.provider_name(policy) == "slurm":
            if not request.settings.endpoints:
                raise UsageError(
                    "the policy's provider is slurm, and a helper job could not reach this job, "
                    "which has no etcd. Leave out --standalone, or write 'provider: auto'."
                )
            self._helpers = HelperJobs(self._step, self._environ, request)

    def auto_size(self) -> int:
        return self._step.nodes

    def etcd_address(self, size: int) -> tuple[str, int] | None:
        if not (self.may_start_spares or (size > 1 and self._step.nodes > 1)):
            return None
        self._first_address = self._addresses[0]
        index = int(self._step.job) + PORTS_BETWEEN_STEPS * int(self._step.number)
        return self._first_address, ETCD_PORTS[index % len(ETCD_PORTS)]

    def node_name(self, given: str | None) -> str:
        if not self.is_managed:
            return super().node_name(given)
        if given not in (None, self._step.node):
            raise UsageError(
                f"Slurm calls this node {self._step.node}, and must be told of it by that name. "
                "Leave out --node-name and PET_NODE_NAME."
            )
        return self._step.node

    def is_this_host(self, host: str) -> bool:
        if host == self._first_address:
            return self._step.node == self._first_nodes[0]
        return super().is_this_host(host)

    def peer_names(self, first: str) -> list[str]:
        names = self._addresses[1:] if first == self._first_address else []
        return [self._environ[HELPER_PEER], *names] if self.is_helper else names

    def launch_advice(self, request: JoinRequest, workers: int) -> Iterable[str]:
        """Only the first task gives advice, as it would be the same for all."""
        step, settings = self._step, request.settings
        if step.task != 0:
            return
        if not (settings.endpoints or self.is_managed):
            if step.tasks > 1:
                yield (
                    f"each of this step's {step.tasks} tasks runs A SEPARATE JOB, as --nnodes is "
                    "1. To train on all of them together, pass --nnodes auto."
                )
            return
        if self._first_address:
            endpoints = (join_host_port(*one) for one in dict.fromkeys(settings.all_endpoints))
            flags = ["--rdzv-endpoint", ",".join(endpoints), "--rdzv-id", settings.job_id]
            log.info("to see this job, run `resilient status %s`.", shlex.join(flags))
        yield from advice.on_this_task(step, self._environ, workers)
        with contextlib.suppress(ProviderError):
            yield from advice.on_the_job(step, self._environ, is_managed=self.is_managed)

    async def fulfil(self, job: Job, request: Request) -> None:
        if self._helpers is None:
            await super().fulfil(job, request)
        elif job.shutdown.ordered_to_stop is None:
            await in_thread(partial(self._helpers.submit, request, self._avoided))

    async def allocation_end(self) -> AllocationEnd | None:
        if not self.allocated:
            return None
        with self._warn_if_unable_to("ask why this agent was signalled"):
            state = await self._read_state()
            if state.requeues > self._step.requeues:
                reason, goes_on = "Slurm has requeued it", True
            elif state.is_being_preempted:
                # Slurm itself does not requeue a job that exits within its GraceTime.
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

    async def watch_allocation(
        self, leave: Callable[[AllocationEnd | None], None], member: Member
    ) -> None:
        """Every agent tracks the time limit, so that an etcd outage cannot delay the stop."""
        settings: dict[str, str] = {}
        with self._warn_if_unable_to("read KillWait"):
            settings = await in_thread(commands.settings)
            self.longest_grace = _minus_margin(float(settings["KillWait"]), KILL_MARGIN)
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
            # Read the limit again, as it may have been raised or lowered.
            if member.is_arbiter or self._state is None or now() >= stop_at():
                with self._warn_if_unable_to("read the time limit"):
                    state = await self._read_state()
                    limit, ends_at = state.time_limit, now() + state.time_left
            if now() >= stop_at():
                log.warning("the job's time limit is near.")
                grace = round(_minus_margin(max(0, ends_at - now()), REQUEUE_MARGIN / 2))
                reason = "its time limit in Slurm is near"
                leave(AllocationEnd(reason=reason, requeue=True, is_time_limit=True, grace=grace))
                return
            await asyncio.sleep(min(ASK_EVERY, stop_at() - now()))

    async def watch_nodes(self, leadership: Leadership) -> None:
        self._leadership = leadership
        if self.is_managed:
            await optional("watching for drained nodes", self._follow_drains(leadership))
        await forever()

    def finish(self, context: ExitContext) -> None:
        if not self.allocated:
            return
        step, end = self._step, context.end
        has_succeeded = bool(context.verdict and context.verdict.succeeded)
        if has_succeeded and (context.was_arbiter or step.task == 0):
            self._note_success()
        if self._helpers and (context.verdict or end):
            with self._warn_if_unable_to("cancel the helper jobs"):
                timeout = 0 if end else HELPERS_LEAVE_WITHIN
                self._helpers.close(is_arbiter=context.was_arbiter, timeout=timeout)
        wants_requeue = end and end.requeue and self.is_managed and not has_succeeded
        if end and wants_requeue and self._may_requeue(context):
            self._output_files.keep(of_all_nodes=False)
            if context.was_arbiter or requeue.wait_for_turn(step, is_urgent=context.was_signalled):
                # Nodes that Slurm drained need no exclusion: it avoids them until they resume.
                bad = [one.node for one in context.exclusions if one.ordered_by != NAME]
                self._output_files.keep(of_all_nodes=True)
                self._output_files.remove_lists()
                requeue.requeue(step, end.reason, bad)
        elif context.was_arbiter and (context.verdict or end):
            self._output_files.remove_lists()
            if not wants_requeue:  # The standbys need the count to refuse the requeue too.
                FreshStarts(step).remove()
            if not context.was_signalled:
                self._end_job_if_no_script_will()

    def _check_provider(self, name: ProviderName) -> None:
        if name != "slurm":
            super()._check_provider(name)

    @cached_property
    def _first_nodes(self) -> list[str]:
        return commands.node_names(self._step.node_list)[: 1 + PEERS]

    @cached_property
    def _addresses(self) -> list[str]:
        """The addresses of the first nodes. Slurm's names for them may not resolve."""
        try:
            nodes = f"--nodes={','.join(self._first_nodes)}"
            addresses = commands.retried(partial(commands.node_addresses, nodes), LAUNCH_WAIT)
        except ProviderError as error:
            raise UsageError(
                f"cannot find the step's first node, where the job's etcd starts: {error}. Put "
                "Slurm's commands on PATH, or pass --rdzv-endpoint FIRST_NODE:PORT."
            ) from None
        return [addresses.get(node, node) for node in self._first_nodes]

    async def _read_state(self) -> JobState:
        self._state = await in_thread(partial(commands.job_state, self._step.reference))
        return self._state

    async def _has_lost_parent(self) -> bool:
        with self._warn_if_unable_to("ask for this helper's parent"):
            return await in_thread(partial(running_parent, self._step)) is None
        return False

    async def _follow_drains(self, leadership: Leadership) -> None:
        await leadership.roster.changed.until(
            lambda: leadership.job and not leadership.job.resumed_at
        )
        while True:
            with self._warn_if_unable_to("ask for drained nodes"):
                await apply_drains(leadership, await in_thread(commands.drained_nodes), NAME)
            job = leadership.job
            if self._helpers and job and (nodes := nodes_to_give_back(leadership.roster.gang(job))):
                with self._warn_if_unable_to("give bad nodes back"):
                    await in_thread(partial(self._helpers.give_back, nodes))
            await asyncio.sleep(ASK_EVERY)

    def _may_requeue(self, context: ExitContext) -> bool:
        step, most = self._step, self._policy.max_requeues
        if self._state and not self._state.may_be_requeued:
            why = "Slurm requeues only a batch job that has `#SBATCH --requeue`"
        elif most is not None and step.requeues >= most:
            why = f"it has had {counted(step.requeues, 'requeue')}. Raise the policy's max_requeues"
        elif self._count_fresh_starts(context) >= MOST_FRESH_STARTS:
            why = (
                f"it has started from step 0 after each of its last {MOST_FRESH_STARTS} time "
                "limits, so it would never finish. Have the script save and resume, as a State "
                "with a checkpoint_dir does, or raise the time limit"
            )
        else:
            return True
        log.error("the job is not requeued: %s.", why)
        return False

    def _count_fresh_starts(self, context: ExitContext) -> int:
        may_requeue = context.was_arbiter or self._step.task in range(requeue.STANDBYS)
        if not (may_requeue and context.end and context.end.is_time_limit):
            return 0
        return FreshStarts(self._step).count_at_time_limit(began_at_step_0=context.began_at_step_0)

    def _note_success(self) -> None:
        """Leave a file for the batch script, as srun fails if any task did, even a replaced one."""
        if self.is_managed and (self._step.tasks > self._request.size or self._helpers):
            try:
                Path(self._step.success_file).touch()
            except OSError as error:
                log.warning("cannot tell the batch script of the success: %s.", error)

    def _end_job_if_no_script_will(self) -> None:
        if not self.is_managed and self._step.tasks >= 2 * self._request.size:
            return  # The step could hold a second gang, which may still be training.
        records = self._leadership.roster.all(NodeRecord) if self._leadership else {}
        present = {node for node, record in records.items() if record.last_seen is None}
        with self._warn_if_unable_to("see to it that the job ends"):
            batch_host.end_job_if_lost(self._step, {self._step.node, *present})

    @contextlib.contextmanager
    def _warn_if_unable_to(self, what: str) -> Iterator[None]:
        """Warn once, and only in a managed job. Others may be in a container without Slurm."""
        try:
            yield
        except ProviderError as error:
            if self.is_managed and what not in self._logged_problems:
                log.warning("cannot %s: %s.", what, error)
            self._logged_problems.add(what)


def _minus_margin(seconds: float, margin: float) -> float:
    """Subtract the margin, but keep at least half of the time."""
    return max(seconds - margin, seconds / 2)
