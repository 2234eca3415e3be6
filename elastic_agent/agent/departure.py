"""Tracks whether an agent must leave, how long it has, and what it must wait for first."""

import asyncio
import logging
import math
import signal as signals
from collections.abc import Awaitable, Callable

from elastic_agent.agent.snapshot_duties import SnapshotDuties
from elastic_agent.platforms.plain import Platform
from rendezvous.member.member import Member
from rendezvous.records.faults import AllocationEnd
from rendezvous.util.aio import now, race, timeout, within
from rendezvous.util.optional import warning_on_failure

log = logging.getLogger(__name__)

# An agent that is told to stop waits this long for each answer from etcd or the arbiter.
LEAVING_WAIT = 2.0


class Departure:
    def __init__(
        self,
        member: Member,
        duties: SnapshotDuties,
        platform: Platform,
        stop_grace: float,
        confirm_idle: Callable[[], Awaitable[None]],
    ) -> None:
        """`confirm_idle` tells the arbiter that this agent has no workers left."""
        self._member, self._duties, self._stop_grace = member, duties, stop_grace
        self._platform, self._confirm_idle = platform, confirm_idle
        self.signal: int | None = None  # the signal for the workers, set once this agent must leave
        self.was_signalled = False  # False if only `begin` has set `signal`
        self.was_interrupted_twice = False  # by Ctrl-C
        self.allocation_end: AllocationEnd | None = None  # as the scheduler told this agent
        self._reported_at: float | None = None

    def note_signal(self, number: int) -> None:
        self.was_interrupted_twice |= self.signal is not None and number == signals.SIGINT
        self.signal, self.was_signalled = self.signal or number, True
        self._member.changed.notify()

    def begin(self, end: AllocationEnd | None) -> None:
        """Leave as after SIGTERM. With `end`, the whole job is stopped."""
        if self.signal is None:
            self.signal, self.allocation_end = signals.SIGTERM, end
            self._member.changed.notify()

    @property
    def deadline(self) -> float:
        """The seconds that the scheduler allows for a stop, even if a save is making progress."""
        limit = self._platform.longest_grace if self.was_signalled else math.inf
        return min(limit, end.grace) if (end := self._end) and end.grace is not None else limit

    @property
    def grace(self) -> float:
        return min(self._stop_grace, self.deadline)

    async def report(self, round_: int) -> None:
        """Report that this agent is leaving, and whether the whole job is.

        A preemption, a suspension and an allocation's end all send the same signal, so the
        scheduler is asked which it was.
        """
        member = self._member
        suspended = bool(member.report and member.report.suspended)
        self._reported_at = self._reported_at or now()
        if not (member.report and member.report.leaving):
            with warning_on_failure("asking the scheduler about the signal"):
                async with timeout(LEAVING_WAIT):
                    suspended = await self._platform.is_suspended()
                    if self.was_signalled and not self.allocation_end:
                        self.allocation_end = await self._platform.allocation_end()
        member.update_report(
            round_,
            leaving=self.signal,
            suspended=suspended or self.allocation_end is not None,
            allocation_end=self.allocation_end,
        )

    async def hand_over(self, is_called_off: Callable[[], bool]) -> bool:
        """Stay while the job needs this agent's snapshots. Return whether the agent is to leave."""
        duties = self._duties
        duties.ask_to_leave()
        if duties.may_leave:
            return True
        log.info("this agent stays until its snapshots are fetched or saved, without a time limit.")
        await self._stay_until(lambda: duties.may_leave or is_called_off())
        if is_called_off():
            duties.cancel_leave_request()
        return not is_called_off()

    async def stay_after_signal(self) -> None:
        """Stay until the snapshots are fetched or saved, or the grace period ends.

        When the allocation ends, all agents are leaving. They then also wait for the verdict,
        because otherwise no arbiter would be left to write it.
        """

        def may_leave() -> object:
            is_released = self._member.job.verdict if self._end else self._duties.may_leave
            return self.was_interrupted_twice or is_released

        self._duties.ask_to_leave()
        if not may_leave():
            await race(self._stay_until(may_leave), self._until_time_is_up())

    @property
    def _end(self) -> AllocationEnd | None:
        return self.allocation_end or self._member.job.shutdown.allocation_end

    @property
    def _spent(self) -> float:
        return now() - (self._reported_at or now())

    async def _until_time_is_up(self) -> None:
        member, duties = self._member, self._duties
        if not (self._end or await within(LEAVING_WAIT, member.flush())):
            return  # Without etcd, no arbiter can answer.
        await asyncio.sleep(max(0, self.grace - self._spent) + LEAVING_WAIT)
        while duties.is_saving and (left := self.deadline - self._spent) > 0:
            await within(left, member.changed.until(lambda: not duties.is_saving))
            await asyncio.sleep(LEAVING_WAIT)

    async def _stay_until(self, is_over: Callable[[], object]) -> None:
        """Wait, confirming at the end of each round that no workers run, as the arbiter expects."""
        member = self._member

        def is_awaited() -> bool:
            return member.record.ready_for < member.job.live_round

        while not is_over():
            if is_awaited():
                await self._confirm_idle()
            await member.changed.until(lambda: is_over() or is_awaited())
