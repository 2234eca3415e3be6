"""Watches this agent's workers for progress, and gathers evidence when a round hangs.

The monitor reports only when the workers have long been idle, and when they move again.
`rendezvous.core.hangs` and `pauses` decide whether the gang hangs, and who is to blame. Once in
each window the monitor also reports how busy each rank was, for `rendezvous.core.stragglers`.
"""

import asyncio
import contextlib
import logging
import math
import random
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

from elastic_agent.monitor.pace import PaceMeter
from elastic_agent.monitor.pause_reports import PauseReporter
from elastic_agent.monitor.pause_watch import PauseWatch
from elastic_agent.monitor.readings import Failure, Probes, Reading, Transport, Uncaught, by_rank
from elastic_agent.monitor.work import WorkLog
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.workers import FailedCollective, Snapshots, UncaughtError, Workers
from rendezvous.core import hangs, rhythm, updates
from rendezvous.core.timing import report_every
from rendezvous.member.member import Member
from rendezvous.records.agents import RoundProgress, Seat
from rendezvous.records.faults import RankState
from rendezvous.records.state import StateProgress
from rendezvous.store import Put, StoreError
from rendezvous.util.aio import now, race, within
from rendezvous.util.text import duration, printable

log = logging.getLogger(__name__)

POLL_EVERY = 0.5
# A short window for stragglers is polled faster, to have about this many samples.
SAMPLES_IN_A_WINDOW = 600
FASTEST_POLL_ON_GLOO = 0.025
FASTEST_POLL = 0.1  # NCCL's watchdog updates what the probe reads no more often than this.
# A script that has raised has this long to end its threads and run its exit hooks.
LINGER_WAIT = 5.0
MESSAGE_WAIT = 10.0  # for the worker to log an error that NCCL has reported
_LOGGED_ERROR = re.compile("(?i)(NCCL|async|CUDA) error")
_WATCHDOG_SAYS: dict[str, Failure] = {
    "Watchdog caught collective operation timeout": "timeout",
    "] Operation timed out after": "timeout",  # the newer backend
    "raised the following async exception: NCCL error": "error",
}
# Limits that keep a report small.
_STACKS_REPORTED = 2
_STACK_CHARACTERS = 4096
_GROUPS_REPORTED = 32


class ProgressMonitor:
    def __init__(
        self, member: Member, probes: Probes, policy: RestartPolicy, snapshots: Snapshots | None
    ) -> None:
        self._snapshots = snapshots
        self._member, self._probes, self._hang = member, probes, policy.timeouts.hang
        stragglers = policy.stragglers
        self._window = math.inf if stragglers.action == "ignore" else stragglers.window
        self.work_log = WorkLog()
        self._progress = RoundProgress(start=0)
        self._began = self._idle = 0.0
        self._first_trainer_step = 0
        self._has_warned_of_blindness = False

    @property
    def trainer_step(self) -> int:
        """The last step that a framework's trainer has been seen at in this round."""
        return self._progress.trainer_step

    @property
    def transports(self) -> Mapping[int, Transport]:
        """The latest transport of each local rank."""
        return self._probes.transports()

    def uncaught(self, rank: int) -> Uncaught | None:
        return self._probes.uncaught(rank)

    def has_trained(self) -> bool | None:
        return self._probes.has_trained()

    def begin_round(self) -> dict[str, str]:
        self._began, self._idle, self._progress = now(), 0.0, RoundProgress(start=0)
        job = self._member.job
        self.work_log = WorkLog(
            job.account.furthest_step if job.account else 0,
            expects_progress=job.training.has_trained and len(job.layout.tasks) == 1,
        )
        return self._probes.begin_round()

    async def watch(self, round_: int, seat: Seat, workers: Workers) -> None:
        """Run from the start of the workers until cancelled."""
        self._progress = RoundProgress(start=round(now() - self._began, 3))
        tasks = [self._poll(round_, workers), self._log_when_stalled(workers)]
        await race(*tasks, *([self._publish(round_)] if seat.number == 0 else []))

    async def pauses_soon(self) -> bool:
        """Whether the workers are in an unusually long pause, or get into one in a few steps."""
        unusual = rhythm.unusual_after(self._member.job.rhythm)
        deadline = now() + 3 * unusual
        while self._idle < unusual and now() < deadline:
            await asyncio.sleep(POLL_EVERY)
        return self._idle >= unusual

    async def gather_evidence(self, round_: int, workers: Workers) -> None:
        ranks = hangs.by_suspicion(await self._rank_states(workers))
        brief = (
            s.replace(stack=s.stack[-_STACK_CHARACTERS:] if place < _STACKS_REPORTED else "")
            for place, s in enumerate(ranks)
        )
        self._member.update_report(round_, rank_states=tuple(brief))

    async def _poll(self, round_: int, workers: Workers) -> None:
        started = polled = now()
        before: list[object] = []
        idle, reported, has_given_up = 0.0, (0.0, False), False
        meter = PaceMeter(self._window)
        pauses = PauseReporter(self._member, round_, self._probes, workers, self._snapshots)
        lingering_since: dict[int, float] = {}  # by rank
        while True:
            is_timing = self._progress.first_collective is None
            # Add jitter, or the samples might always fall in the same part of a step.
            pause = self._poll_every * random.uniform(0.7, 1.3)
            await asyncio.sleep(min(pause, 0.02 + (now() - started) / 10 if is_timing else 1))
            readings = await self._probes.read()
            progress = [reading.progress for reading in readings]
            # Time in which this agent was itself suspended does not count.
            waited = idle + min(now() - polled, 4 * POLL_EVERY)
            is_blind = self._is_blind(readings)
            idle = self._idle = waited if progress == before and not is_blind else 0.0
            before, polled = progress, now()
            self._record_progress(readings, workers.reached, now() - started)
            self._record_trainer(readings)
            self._record_state()
            self.work_log.add(readings, workers.reached or self.trainer_step, now() - self._began)
            self._record_trial(workers.reached)
            if pace := meter.add(readings, now()):
                self._member.update_report(round_, pace=pace)

            limits = (self._hang or math.inf, hangs.STALLED_AFTER)
            passed = max((limit for limit in limits if idle >= limit), default=0.0)
            has_joined = any(reading.has_joined for reading in readings)
            idleness = (passed, bool(passed) and has_joined)
            if idleness != reported:
                reported = idleness
                self._member.update_report(round_, idle=passed, has_joined=has_joined)
            for reading in (_with_logged_failure(reading, workers) for reading in readings):
                if not has_given_up and (failed := self._failed_collective(reading, idle, waited)):
                    has_given_up = True
                    workers.give_up(reading.rank, await _once_logged(failed, reading.rank, workers))
                if reading.lingers and _is_overdue(reading.rank, lingering_since):
                    workers.give_up(reading.rank, UncaughtError(LINGER_WAIT))
            if self._hang is None:
                self._follow_pause(pauses.watch, readings, workers.reached, idle)
                await pauses.update(has_joined=has_joined)

    def _follow_pause(
        self, watch: PauseWatch, readings: Sequence[Reading], reached: int, idle: float
    ) -> None:
        step, state = reached or self.trainer_step, self._progress.state
        watch.follow(readings, step=step, state=state, age=now() - self._began, idle=idle)
        self._progress = self._progress.replace(usual_step=round(watch.usual_step, 2))

    @property
    def _poll_every(self) -> float:
        is_gloo = any(transport.backend == "gloo" for transport in self.transports.values())
        fastest = FASTEST_POLL_ON_GLOO if is_gloo else FASTEST_POLL
        return min(POLL_EVERY, max(fastest, self._window / SAMPLES_IN_A_WINDOW))

    def _is_blind(self, readings: Sequence[Reading]) -> bool:
        """Whether a probe is blind. Such a seat never counts as idle, so no hang is reported."""
        blind = next((reading for reading in readings if reading.blind), None)
        if blind and not self._has_warned_of_blindness:
            self._has_warned_of_blindness = True
            log.warning(
                "the probe in rank %d is blind: it cannot read torch's collectives (%s). While "
                "that lasts, no hang is reported. A newer torchrun-resilient may read them.",
                blind.rank,
                blind.blind,
            )
        return blind is not None

    def _record_progress(self, readings: Sequence[Reading], step: int, elapsed: float) -> None:
        progress = self._progress
        collectives = max((sum(reading.counts.values()) for reading in readings), default=0)
        if collectives > progress.collectives or step > progress.step:
            self._progress = progress.replace(
                first_collective=progress.first_collective or round(elapsed, 3),
                collectives=max(collectives, progress.collectives),
                step=step,
            )
            if progress.first_collective is None or (step and not progress.step):
                self._member.changed.notify()

    def _record_trainer(self, readings: Sequence[Reading]) -> None:
        step, has_resumed = max((r.trainer for r in readings if r.trainer), default=(0, False))
        if not step:
            return
        # Only the round's first trainer counts, as a script may rightly begin a second from 0.
        if not self._progress.trainer_step:
            self._first_trainer_step = step
            self._progress = self._progress.replace(trainer_began_afresh=not has_resumed)
            self._member.changed.notify()
        self._progress = self._progress.replace(trainer_step=step)

    def _record_state(self) -> None:
        if self._snapshots:
            before = self._progress.state
            state = self._snapshots.progress(self._progress.collectives)
            self._progress = self._progress.replace(state=state)
            if _state_milestones(state) != _state_milestones(before):
                self._member.changed.notify()

    def _record_trial(self, step: int) -> None:
        has_passed = updates.has_passed(
            self._member.job,
            step=step,
            trainer_steps=self.trainer_step and self.trainer_step - self._first_trainer_step + 1,
            worked=self.work_log.seconds,
            age=now() - self._began,
        )
        if has_passed and not self._progress.has_passed_trial:
            self._progress = self._progress.replace(has_passed_trial=True)
            self._member.changed.notify()

    def _failed_collective(
        self, reading: Reading, idle: float, waited: float
    ) -> FailedCollective | None:
        """Return the failure that should end the round now, if there is one.

        NCCL's watchdog takes a minute or more to end a worker, and `@recoverable` turns it off.
        `waited` is the idle time up to this reading, in which the failure may look like progress.
        """
        rank, is_left_to_nccl = reading.rank, self._hang == math.inf and reading.has_watchdog
        if reading.failure == "error" and not is_left_to_nccl:
            return FailedCollective("NCCL has reported an error", timed_out=False, waited=waited)
        if reading.failure == "timeout" and not is_left_to_nccl:
            error = f"a collective of rank {rank} has timed out"
            return FailedCollective(error, timed_out=True, waited=waited)
        if self._hang is None and reading.timeout and idle >= reading.timeout:
            error = f"rank {rank} waited {duration(idle)} in a collective"
            return FailedCollective(error, timed_out=True, waited=idle)
        return None

    async def _publish(self, round_: int) -> None:
        member, written = self._member, None

        def milestones() -> list[object]:
            progress = self._progress
            counts = progress.collectives, progress.step, progress.trainer_step
            state = _state_milestones(progress.state)
            return [*map(bool, counts), progress.has_passed_trial, *state]

        def has_milestone() -> bool:
            return milestones() != passed

        while True:
            progress, passed = self._progress.replace(work=self.work_log.work), milestones()
            if progress != written:
                with contextlib.suppress(StoreError):  # The next iteration retries.
                    value = progress.replace(time=time.time()).encode()
                    await member.store.write([Put(member.keys.round_progress(round_), value)], {})
                    written = progress
            await within(report_every(now() - self._began), member.changed.until(has_milestone))

    async def _log_when_stalled(self, workers: Workers) -> None:
        member = self._member
        while True:
            await member.changed.until(lambda: member.job.is_stalled)
            for rank_state in await self._rank_states(workers):
                log.warning("rank %d is %s:", rank_state.rank, rank_state.state)
                for line in rank_state.stack.split("\n"):
                    log.warning("%s", line)
            await member.changed.until(lambda: not member.job.is_stalled)

    async def _rank_states(self, workers: Workers) -> list[RankState]:
        readings = by_rank(await self._probes.inspect())
        return await asyncio.gather(*(_rank_state(reading, workers) for reading in readings))


def _with_logged_failure(reading: Reading, workers: Workers) -> Reading:
    """Take NCCL's failure from the worker's output if the probe cannot get the GIL to report it."""
    if reading.may_hide_failure and not reading.failure:
        output = workers.error_output(reading.rank)
        for text, failure in _WATCHDOG_SAYS.items():
            if text in output:
                return replace(reading, failure=failure)
    return reading


async def _once_logged(failed: FailedCollective, rank: int, workers: Workers) -> FailedCollective:
    """Wait until the worker logs NCCL's error message, which the diagnosis and the rules read.

    torch's new backend logs the message only after it has dumped its flight recorder.
    """
    began = now()
    while not failed.timed_out and now() - began < MESSAGE_WAIT:
        if _LOGGED_ERROR.search(workers.error_output(rank)):
            break
        await asyncio.sleep(FASTEST_POLL)
    return replace(failed, waited=failed.waited + now() - began)


def _state_milestones(state: StateProgress | None) -> list[object]:
    state = state or StateProgress()
    return [state.first_step is not None, state.is_restored, bool(state.stall), state.kept]


def _is_overdue(rank: int, lingering_since: dict[int, float]) -> bool:
    """Return True, only once, when the rank's process has outlived its script for too long."""
    if now() - lingering_since.setdefault(rank, now()) < LINGER_WAIT:
        return False
    lingering_since[rank] = math.inf
    log.warning(
        "rank %d has raised an exception, but a thread or an exit hook keeps its process alive.",
        rank,
    )
    return True


async def _rank_state(reading: Reading, workers: Workers) -> RankState:
    stack = "\n".join(map(printable, reading.stack.splitlines()))
    return RankState(
        rank=reading.rank,
        state=reading.state,
        counts=dict(islice(reading.counts.items(), _GROUPS_REPORTED)),
        device_stuck=reading.device_stuck,
        stack=stack,
        saved=await workers.save(reading.rank, "stacks.txt", f"{stack}\n") if stack else None,
    )
