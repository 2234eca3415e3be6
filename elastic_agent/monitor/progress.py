"""Watches this agent's workers for progress, and gathers evidence when a round has hung.

It writes to the store only when they have been idle for long, and when they move again. Whether the
gang hangs, and because of whom, is for `rendezvous.hangs` to say.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, Protocol

from elastic_agent.workers import FailedCollective, Workers
from rendezvous.core import hangs
from rendezvous.member.member import Member
from rendezvous.records import Pulse, Seat, Standing, State
from rendezvous.store import Put, StoreError
from rendezvous.util.aio import now, race
from rendezvous.util.text import duration, printable

log = logging.getLogger(__name__)

LOOK_EVERY = 0.5
PULSE_EVERY = 15.0
# These keep a report small.
_STACKS_REPORTED = 2
_STACK_CHARACTERS = 4096
_GROUPS_REPORTED = 32

Failure = Literal["timeout", "error"]


@dataclass(frozen=True)
class Reading:
    """What one worker's probe says."""

    rank: int
    progress: object  # it changes whenever the worker gets on
    has_joined: bool  # it has been seen in torch.distributed, or to call heartbeat()
    state: State
    # The collectives that it has entered, by group. Once inspected, those that its GPU has.
    counts: Mapping[str, int] = field(default_factory=dict)
    timeout: float | None = None  # of the collective that it has long been waiting in
    failure: Failure | None = None  # NCCL has given a collective up
    has_watchdog: bool = True  # NCCL's watchdog would end the process after that, in a minute or so
    device_stuck: bool = False  # its GPU does not get to the collectives that it was given
    stack: str = ""


class Probes(Protocol):
    def begin_round(self) -> dict[str, str]:
        """Return the variables that workers need."""

    async def read(self) -> list[Reading]: ...

    async def inspect(self) -> list[Reading]:
        """Read them with their stacks. This takes under a second."""


class Vigil:
    def __init__(self, member: Member, probes: Probes, hang: float | None) -> None:
        self._member, self._probes, self._hang = member, probes, hang
        self._pulse = Pulse(start=0)
        self._began = 0.0

    def begin_round(self) -> dict[str, str]:
        self._began = now()
        return self._probes.begin_round()

    async def watch(self, round_: int, seat: Seat, workers: Workers) -> None:
        """Run from the start of the workers until cancelled."""
        self._pulse = Pulse(start=round(now() - self._began, 3))
        duties = [self._look(round_, seat, workers), self._log_when_quiet(workers)]
        await race(*duties, *([self._publish(round_)] if seat.number == 0 else []))

    async def gather_evidence(self, round_: int, workers: Workers) -> None:
        standings = hangs.by_suspicion(await self._standings(workers))
        brief = (
            s.but(stack=s.stack[-_STACK_CHARACTERS:] if place < _STACKS_REPORTED else "")
            for place, s in enumerate(standings)
        )
        self._member.tell(round_, standings=tuple(brief))

    async def _look(self, round_: int, seat: Seat, workers: Workers) -> None:
        started = looked = now()
        before: list[object] = []
        idle, said, has_given_up = 0.0, (0.0, False), False
        while True:
            is_timing = seat.number == 0 and self._pulse.first_collective is None
            await asyncio.sleep(min(LOOK_EVERY, 0.02 + (now() - started) / 10 if is_timing else 1))
            readings = await self._probes.read()
            progress = [reading.progress for reading in readings]
            # Time in which this agent was itself suspended does not count.
            waited = idle + min(now() - looked, 4 * LOOK_EVERY)
            idle = waited if progress == before else 0.0
            before, looked = progress, now()
            self._note(readings, workers.reached, now() - started)

            limits = (self._hang or math.inf, hangs.QUIET_AFTER)
            passed = max((limit for limit in limits if idle >= limit), default=0.0)
            news = (passed, bool(passed) and any(reading.has_joined for reading in readings))
            if news != said:
                said = news
                self._member.tell(round_, idle=news[0], has_joined=news[1])
            for reading in readings:
                if not has_given_up and (failed := self._failed_collective(reading, idle, waited)):
                    has_given_up = True
                    workers.give_up(reading.rank, failed)

    def _note(self, readings: Sequence[Reading], step: int, elapsed: float) -> None:
        pulse = self._pulse
        collectives = max((sum(reading.counts.values()) for reading in readings), default=0)
        if collectives > pulse.collectives or step > pulse.step:
            self._pulse = pulse.but(
                first_collective=pulse.first_collective or round(elapsed, 3),
                collectives=max(collectives, pulse.collectives),
                step=step,
            )
            if pulse.first_collective is None or (step and not pulse.step):
                self._member.changed.ring()

    def _failed_collective(
        self, reading: Reading, idle: float, waited: float
    ) -> FailedCollective | None:
        """NCCL's watchdog takes a minute or more to end a worker, and `@recoverable` turns it off.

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

        def has_milestone() -> bool:
            pulse = self._pulse
            return (bool(pulse.collectives), bool(pulse.step)) != milestones

        milestones = (False, False)
        while True:
            await race(asyncio.sleep(PULSE_EVERY), member.changed.until(has_milestone))
            pulse = self._pulse
            milestones = (bool(pulse.collectives), bool(pulse.step))
            if pulse != written:
                with contextlib.suppress(StoreError):  # The next one will do.
                    value = pulse.but(time=time.time()).encode()
                    await member.store.write([Put(member.keys.pulse(round_), value)], {})
                    written = pulse

    async def _log_when_quiet(self, workers: Workers) -> None:
        member = self._member
        while True:
            await member.changed.until(lambda: member.job.quiet)
            for standing in await self._standings(workers):
                for line in [
                    f"rank {standing.rank} is {standing.state}:",
                    *standing.stack.split("\n"),
                ]:
                    log.warning("%s", line)
            await member.changed.until(lambda: not member.job.quiet)

    async def _standings(self, workers: Workers) -> list[Standing]:
        # A wrapper script may run several Pythons for one rank.
        readings = sorted(
            await self._probes.inspect(), key=lambda r: (r.state != "ended", r.has_joined)
        )
        by_rank = {reading.rank: reading for reading in readings}
        return await asyncio.gather(*(_standing(r, workers) for _, r in sorted(by_rank.items())))


async def _standing(reading: Reading, workers: Workers) -> Standing:
    stack = "\n".join(map(printable, reading.stack.splitlines()))
    return Standing(
        rank=reading.rank,
        state=reading.state,
        counts=dict(islice(reading.counts.items(), _GROUPS_REPORTED)),
        device_stuck=reading.device_stuck,
        stack=stack,
        saved=await workers.save(reading.rank, "stacks.txt", f"{stack}\n") if stack else None,
    )
