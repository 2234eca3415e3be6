"""The agent's main loop: it runs workers when the arbiter says so, and reports how they end.

The agent decides nothing for the job. When a worker fails it only reports the fault, and the
arbiter (`rendezvous.core.decide`) orders every agent to stop. Everything runs on one event loop,
and a restart is driven by events alone: a worker exits, a signal arrives or the job record changes.
"""

import asyncio
import logging
import math
import signal
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import Protocol

from elastic_agent.agent.departure import LEAVING_WAIT, Departure
from elastic_agent.agent.health_checks import HealthChecks
from elastic_agent.agent.link_tests import LinkTests, Network
from elastic_agent.agent.snapshot_duties import SnapshotDuties
from elastic_agent.boot._resilient_notice import NODE_VARIABLE
from elastic_agent.code.versions import CodeVersions
from elastic_agent.monitor.progress import ProgressMonitor
from elastic_agent.platforms.plain import Platform
from elastic_agent.policy.model import RestartPolicy, has_own_budget
from elastic_agent.process import SLOW_DEATH
from elastic_agent.workers import Assignment, Launcher, WorkerExit, Workers
from rendezvous.core import arguments, job_keys, resumes, step_rules
from rendezvous.core.blame import has_culprit, worst
from rendezvous.member.member import Member
from rendezvous.member.round_store import RoundStore
from rendezvous.records.agents import LastRound, Report, Seat
from rendezvous.records.faults import Fault
from rendezvous.records.job import Job, Verdict
from rendezvous.records.nodes import Exclusion, NetworkTest
from rendezvous.util.aio import forever, now, race, within
from rendezvous.util.optional import optional, warning_on_failure
from rendezvous.util.text import duration, signal_name

log = logging.getLogger(__name__)

UNLIMITED_RESTARTS = 2**31 - 1  # for scripts that read TORCHELASTIC_MAX_RESTARTS as a number

_UNKILLABLE = "a worker's process is still alive after SIGKILL"


@dataclass(frozen=True)
class Signalled:
    signal: int


@dataclass(frozen=True)
class Recreate:
    """The policy wants every agent re-created."""

    reason: str


@dataclass(frozen=True)
class Misfit:
    """This agent joined before the first round, and has turned out not to fit any seat."""

    reason: str


@dataclass(frozen=True)
class WrongKey(Misfit):
    """This agent is a spare whose key would not let it fetch the job's snapshots."""


Outcome = Verdict | Signalled | Exclusion | Recreate | Misfit


class NodeChecker(Protocol):
    """Diagnoses this node's failed workers, and the node itself."""

    @property
    def visible_gpus(self) -> int:
        """The number of GPUs that the workers could use, or 0 if that is not known."""

    def begin_round(self) -> None: ...

    async def diagnose(self, worker_exit: WorkerExit, seat: Seat) -> Fault | None: ...

    def diagnose_node(self, seat: Seat) -> Fault | None:
        """Return a hardware fault that the kernel has logged in this round, if any."""

    async def until_node_fails(self, seat: Seat) -> Fault:
        """Wait until the kernel logs a hardware fault of a GPU that the workers could use."""

    async def check_health(self) -> str | None:
        """Return why the node is unfit, or None if it is healthy."""


class Agent:
    def __init__(
        self,
        member: Member,
        policy: RestartPolicy,
        *,
        launcher: Launcher,
        round_store: RoundStore,
        checker: NodeChecker,
        code: CodeVersions,
        monitor: ProgressMonitor,
        snapshot_duties: SnapshotDuties,
        network: Network | None,
        idles_when_excluded: bool,
        silence_limit: float,
        platform: Platform,
    ) -> None:
        """The workers are killed if this agent is frozen for `silence_limit` seconds."""
        self._member, self._policy = member, policy
        self._launcher, self._round_store, self._checker = launcher, round_store, checker
        self._idles_when_excluded = idles_when_excluded
        self._monitor, self._code, self._snapshot_duties = monitor, code, snapshot_duties
        check = checker.check_health if policy.health_check else None
        self._health_checks = HealthChecks(member, check)
        self._link_tests = LinkTests(member, network)
        self._silence_limit = silence_limit
        self._last_started = self._reached = 0
        self._has_trained = False
        self.workers: Workers | None = None
        self.departure = Departure(
            member, snapshot_duties, platform, policy.timeouts.stop_grace, self._confirm_idle
        )

    def stop(self, number: int) -> None:
        """Leave the gang because of a signal. The job goes on without this agent."""
        self.departure.note_signal(number)
        if self.departure.was_interrupted_twice and self.workers:
            log.warning("interrupted again: killing the workers.")
            self.workers.kill()

    async def run(self) -> Outcome:
        """Take part until the job ends or this agent must leave. No worker outlives the call."""
        member, departure = self._member, self.departure
        await member.flush()
        outcome = await self._work()
        while not (isinstance(outcome, Signalled) or await self._hand_over(outcome)):
            outcome = await self._work()
        if isinstance(outcome, Signalled):
            await departure.report(self._last_started)
            await departure.stay_after_signal()
            if not departure.was_signalled:
                outcome = member.job.verdict or outcome
        await within(LEAVING_WAIT, member.flush())
        return outcome

    async def _hand_over(self, outcome: Outcome) -> bool:
        """Wait until the snapshots are safe. Return False if `outcome` changes, as by a revival."""
        return await self.departure.hand_over(is_called_off=lambda: self._outcome() != outcome)

    async def _work(self) -> Outcome:
        member, health_checks = self._member, self._health_checks
        try:
            while (outcome := self._outcome()) is None:
                health_checks.note_exclusion()
                if health_checks.was_revived:
                    await self._until_done_or_leaving(health_checks.check_after_revival())
                elif self._must_get_ready():
                    await self._until_done_or_leaving(self._get_ready())
                elif seat := self._seat_to_start():
                    member.has_workers = True
                    await self._run_round(member.job, seat)
                    member.has_workers = False
                elif order := self._link_tests.due:
                    await self._test_links(order)
                else:
                    has_work = member.changed.until(self._has_work)
                    await race(self._wait_as_spare(), health_checks.keep_checking(), has_work)
        finally:
            await self._stop_parked()
        health_checks.note_exclusion()
        return outcome

    async def _until_done_or_leaving(self, work: Awaitable[None]) -> None:
        await race(work, self._member.changed.until(self._outcome))

    def _outcome(self) -> Outcome | None:
        if self.departure.signal:
            return Signalled(self.departure.signal)
        member, job = self._member, self._member.job
        if not member.seat and (reason := arguments.misfit(job, member.record)):
            return Misfit(reason)
        if not member.seat and job_keys.lacks_key(job, member.record):
            return WrongKey(
                "its snapshots need a different job key from the one that this agent has"
            )
        exclusion = None if self._idles_when_excluded else member.exclusion
        must_be_recreated = member.record.first_round < job.fresh_from
        return job.verdict or exclusion or (Recreate(job.outcome) if must_be_recreated else None)

    def _must_get_ready(self) -> bool:
        return self._member.record.ready_for < self._member.job.live_round

    def _seat_to_start(self) -> Seat | None:
        job = self._member.job
        is_new = job.phase == "running" and job.round > self._last_started
        return self._member.seat if is_new else None

    def _has_work(self) -> object:
        member = self._member
        exclusion_has_changed = bool(member.exclusion) != member.record.health.needs_check
        return (
            self._outcome()
            or exclusion_has_changed
            or self._must_get_ready()
            or self._seat_to_start()
            or self._link_tests.due
        )

    async def _get_ready(self) -> None:
        member = self._member
        if not (member.seat and member.record.ready_for):
            await self._health_checks.check()
        await self._code.check()
        await self._confirm_idle()

    async def _confirm_idle(self) -> None:
        port = await self._round_store.reserve()
        member, monitor = self._member, self._monitor
        had_workers = self._last_started == member.job.live_round - 1 > 0
        member.update_record(
            last_round=LastRound(
                reached=self._reached,
                trainer_step=monitor.trainer_step,
                worked=monitor.work_log.seconds,
                work=monitor.work_log.work if had_workers else None,
                has_trained=self._has_trained,
                backend=next((one.backend for one in monitor.transports.values()), None),
            ),
            links=None,
            snapshots={"state": self._snapshot_duties.held(), "is_saving": False},
        )
        member.mark_ready(member.job.live_round, port)

    async def _test_links(self, order: NetworkTest) -> None:
        tests = self._link_tests
        is_obsolete = self._member.changed.until(lambda: self._outcome() or tests.due != order)
        await race(tests.take(order, self._monitor.transports), is_obsolete)

    async def _wait_as_spare(self) -> None:
        await self._member.changed.until(lambda: not self._member.seat)
        await asyncio.shield(self._stop_parked())
        await self._round_store.retire()
        await forever()

    async def _stop_parked(self, unless_in: Assignment | None = None) -> bool:
        """Stop parked workers that `unless_in` cannot reuse. If one survives, the node is unfit."""
        stopping = self._launcher.stop_parked(unless_in)
        if not (all_gone := await race(stopping, self._stop_waiting_to_leave(0))):
            self._health_checks.declare_unfit(_UNKILLABLE)
        return all_gone

    async def _run_round(self, job: Job, seat: Seat) -> None:
        self._last_started = job.round
        exits: asyncio.Queue[WorkerExit | None] = asyncio.Queue()
        self._checker.begin_round()
        env = self._monitor.begin_round()
        await (self._round_store.serve() if seat.number == 0 else self._round_store.retire())
        # Reading the code can hang on a file system, so an order to stop must cancel it.
        if not (code := await race(self._code.begin_round(job), self._until_stopped(job.round))):
            return
        version, variables = code
        assignment = replace(self._assignment(job, seat, env | variables), code_version=version)
        if not await self._stop_parked(unless_in=assignment):
            return  # The arbiter excludes this node, which ends the round.
        self._reached = 0
        starting = self._launcher.start(assignment, exits.put_nowait)
        # Starting the workers can hang in the same way.
        self.workers = workers = await race(starting, self._until_stopped(job.round))
        if workers is None:
            return
        reporter = asyncio.create_task(self._report_exits(job.round, seat, exits))
        try:
            watching = optional("watching for hangs", self._monitor.watch(job.round, seat, workers))
            reading_log = optional(
                "reading the kernel log", self._watch_kernel_log(job.round, seat)
            )
            is_stopped = self._until_stopped(job.round)
            await race(is_stopped, watching, reading_log, asyncio.shield(reporter))
            if self._may_have_hung(job.round):
                with warning_on_failure("gathering the workers' stacks"):
                    await self._monitor.gather_evidence(job.round, workers)
        finally:
            all_gone = await self._stop(workers, job.round)
            self.workers, self._reached = None, workers.reached
            exits.put_nowait(None)
            fault = await reporter

        # Without a probe, assume that a failed worker had trained: it may have run for long.
        has_trained = self._monitor.has_trained()
        self._has_trained |= bool(fault) if has_trained is None else has_trained
        if (logged := self._checker.diagnose_node(seat)) and not self._outcome():
            fault = self._report_fault(job.round, logged)
        if not all_gone:
            self._health_checks.declare_unfit(_UNKILLABLE)
        # After a hang every node checks its health, as the broken one may have no failed worker.
        elif (fault or self._may_have_hung(job.round)) and not self._outcome():
            await self._until_done_or_leaving(self._health_checks.check())

    async def _watch_kernel_log(self, round_: int, seat: Seat) -> None:
        """Report a fatal error in the kernel log at once, as a dead GPU's worker may only hang."""
        logged = await self._checker.until_node_fails(seat)
        # On a shared host, a GPU that no worker uses may be another job's.
        users = sum(one.backend != "gloo" for one in self._monitor.transports.values())
        is_ours = self._checker.visible_gpus <= users or await self._monitor.pauses_soon()
        if is_ours and not ((report := self._report_on(round_)) and report.finished):
            log.warning("%s.", logged)
            self._report_fault(round_, logged)

    def _report_on(self, round_: int) -> Report | None:
        report = self._member.report
        return report if report and report.round == round_ else None

    def _report_fault(self, round_: int, fault: Fault) -> Fault:
        """Report the fault, unless a graver one was. Return the one that stands."""
        earlier = report.fault if (report := self._report_on(round_)) else None
        # The kernel log names no rank, so a worker's own error says more about the same fault.
        faults = sorted(filter(None, (earlier, fault)), key=lambda one: one.rank is None)
        fault = worst(faults) or fault
        self._member.update_report(round_, fault=fault)
        return fault

    async def _until_stopped(self, round_: int) -> None:
        member = self._member

        def ordered() -> bool:
            is_over = (member.job.phase, member.job.round) != ("running", round_)
            return is_over or not member.seat or member.abandoned == round_

        await member.changed.until(lambda: ordered() or self.departure.signal)
        if (end := member.job.shutdown.allocation_end) and end.is_signalled:
            # The scheduler is about to signal these workers. Wait, so that they get no second one.
            await within(LEAVING_WAIT, member.changed.until(lambda: self.departure.signal))
        if self.departure.signal:
            # Wait for the arbiter's order, so that all ranks are signalled together and can save as
            # a group.
            await self.departure.report(round_)
            await within(LEAVING_WAIT, member.changed.until(ordered))

    def _may_have_hung(self, round_: int) -> bool:
        job = self._member.job
        is_ending = (job.phase, job.round) == ("restarting", round_)
        return is_ending and bool(job.cause and (job.cause.victim or job.cause.early))

    async def _stop(self, workers: Workers, round_: int) -> bool:
        (number, grace), job = self._how_to_stop(round_), self._member.job
        # If etcd is down, the round still reads "running" when a signal ends it.
        is_unordered = job.phase == "running" and self.departure.signal is not None
        is_planned = is_unordered or (job.phase == "restarting" and job.stop.planned)
        began = now()

        def grace_left() -> float:
            """Leave the workers some time to exit, even if a save has used up the grace period."""
            spent = now() - began if is_planned else 0
            least = min(self._policy.timeouts.crash_grace, grace, self.departure.deadline - spent)
            return max(grace - spent, least, 0)

        try:
            if job.phase == "succeeded" and number != signal.SIGKILL:
                is_signalled = self._member.changed.until(lambda: self.departure.signal)
                await race(workers.wait_for_leftovers(grace), is_signalled)
            if is_planned and number != signal.SIGKILL:
                await self._snapshot_duties.save_before_stop(grace, self.departure.deadline)
            if job.phase == "restarting" and number != signal.SIGKILL:
                await workers.park(grace_left() if is_planned else math.inf)
        finally:
            grace = grace_left()
            is_fault = job.phase == "restarting" and not is_planned
            save_grace = self.departure.grace if is_fault and number != signal.SIGKILL else 0
            stopping = workers.stop(number, grace, save_grace)
            all_gone = await race(stopping, self._stop_waiting_to_leave(grace))
        return all_gone

    async def _stop_waiting_to_leave(self, grace: float) -> bool:
        """Bound the wait for dying workers once this agent must leave. The node is not blamed."""
        await self._member.changed.until(lambda: self.departure.signal)
        await asyncio.sleep(grace + SLOW_DEATH)
        return True

    def _how_to_stop(self, round_: int) -> tuple[int, float]:
        member, job, timeouts = self._member, self._member.job, self._policy.timeouts
        is_marked_dead = member.exclusion and member.exclusion.order == "mark-dead"
        is_left_out = member.superseded or member.abandoned == round_ or not member.seat
        if job.round != round_ or is_left_out or is_marked_dead:
            log.warning("round %d ended without this agent: killing its workers.", round_)
            return signal.SIGKILL, 0
        if self.departure.signal or job.phase != "restarting":
            number, grace = self.departure.signal or signal.SIGTERM, self.departure.grace
        else:
            number = job.stop.signal
            grace = self.departure.grace if job.stop.planned else timeouts.crash_grace
        if self.departure.signal or (job.phase == "restarting" and job.stop.planned):
            log.info("workers get %s, and %s to exit.", signal_name(number), duration(grace))
        return number, grace

    async def _report_exits(
        self, round_: int, seat: Seat, exits: asyncio.Queue[WorkerExit | None]
    ) -> Fault | None:
        """Report each worker's exit to the arbiter. Return the most serious of their faults."""
        member = self._member
        faults: list[Fault] = []
        finished = 0
        while worker_exit := await exits.get():
            if self.departure.signal:
                continue  # A scheduler signals the workers too, so this exit may be no fault.
            if worker_exit.finished:
                finished += 1
                if worker_exit.rank == 0 and not faults and self._policy.success == "rank0":
                    member.update_report(round_, rank0_finished=True)
                if finished == member.job.spec.workers_per_seat:
                    log.info("this agent's workers have finished.")
                    work = self._monitor.work_log.finished
                    member.update_report(round_, finished=True, work=work)
            elif fault := await self._checker.diagnose(self._with_traceback(worker_exit), seat):
                log.warning("%s.%s", fault, fault.advice and f" {fault.advice}.")
                faults.append(fault)
                self._report_fault(round_, fault)
        return worst(faults)

    def _with_traceback(self, worker_exit: WorkerExit) -> WorkerExit:
        """Add the probe's traceback, as the tail of the output may lack a long error's start."""
        if worker_exit.exit_code != 1 or not (uncaught := self._monitor.uncaught(worker_exit.rank)):
            return worker_exit
        recorded = worker_exit.recorded or uncaught.traceback
        return replace(worker_exit, recorded=recorded, raised_os_error=uncaught.is_os_error)

    def _assignment(self, job: Job, seat: Seat, env: dict[str, str]) -> Assignment:
        assert job.master, "a running round has a store"
        budget = self._policy.max_restarts
        may_fail_early = not (job.training.has_trained or has_own_budget(self._policy))
        return Assignment(
            job_id=self._member.keys.job_id,
            restarts=job.restarts,
            max_restarts=UNLIMITED_RESTARTS if budget is None else budget,
            seat=seat.number,
            size=job.spec.size,
            role_index=seat.role_index,
            role_size=job.layout.role_sizes[seat.task.role],
            master=job.master,
            env=env | {NODE_VARIABLE: seat.node},
            at_fault=job.cause.rank if job.cause and has_culprit(job.cause) else None,
            reached=job.training.reached,
            why_cold=resumes.why_cold(job),
            shortens_repeats=lambda: may_fail_early and not self._monitor.has_trained(),
            run=job.run,
            address=self._member.record.snapshot_endpoint.address,
            failure_domain=self._member.record.failure_domain,
            shared_node=seat.node if job.state.shares_nodes else "",
            sources=seat.sources,
            resume_rules=resumes.rules(job),
            step_rules=step_rules.rules(job, is_checked=self._policy.bad_steps.action != "ignore"),
            silence_limit=self._silence_limit,
        )
