"""An agent from its arrival to its departure: join, take part, see the events out, leave."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from elastic_agent.agent import Agent, Outcome, Signalled
from rendezvous.aio import race, within
from rendezvous.election import Candidate
from rendezvous.joining import Joining
from rendezvous.member import Member
from rendezvous.records import Delivered, Event, Job, Verdict
from rendezvous.store import Snapshot, StoreError, read_until

# How long agents stay for `notify`: after the verdict, and when only this one is leaving.
LAST_EVENTS_WAIT = 30.0
LEAVER_EVENTS_WAIT = 3.0
REPORTED_EVENTS = 64

# Work that goes on beside the agent, from when it has joined until it is cancelled.
Duty = Callable[[Member], Awaitable[None]]


@dataclass(frozen=True)
class Departure:
    outcome: Outcome
    job: Job | None = None  # None if the agent never joined
    events: tuple[Event, ...] = ()  # the last of them


class Lifecycle:
    def __init__(
        self,
        member: Member,
        joining: Joining,
        candidate: Candidate,
        agent: Agent,
        duties: Sequence[Duty],
        *,
        notifies: bool,
    ) -> None:
        self._member, self._joining, self._candidate = member, joining, candidate
        self.agent = agent
        self._duties = duties
        self._notifies = notifies

    async def run(self) -> Departure:
        member = self._member
        try:
            if replayed := await race(self._joining.run(), self._signalled()):
                assert replayed.verdict
                return Departure(replayed.verdict, replayed, await self._last_events(replayed))
            if self.agent.told_to_stop:
                return Departure(Signalled(self.agent.told_to_stop))
            duties: list[Awaitable[Any]] = [member.run(), self._candidate.run()]
            duties += [duty(member) for duty in self._duties]
            departure: Departure = await race(self._take_part(), *duties)
            return departure
        finally:
            await member.lease.release()

    async def _signalled(self) -> None:
        await self._member.changed.until(lambda: self.agent.told_to_stop)

    async def _take_part(self) -> Departure:
        outcome = await self.agent.run()
        member = self._member
        if member.superseded:
            return Departure(outcome, member.job)
        if not isinstance(outcome, Verdict):
            if member.is_arbiter:
                await within(LEAVER_EVENTS_WAIT, self._events_delivered())
            return Departure(outcome, member.job)
        # Every agent stays, so that there is always one left to take over as arbiter.
        await race(within(LAST_EVENTS_WAIT, self._events_delivered()), self._signalled())
        return Departure(outcome, member.job, await self._last_events(member.job))

    async def _events_delivered(self) -> None:
        member, key = self._member, self._member.keys.delivered

        def is_done(found: Snapshot) -> bool:
            return (found.get(key, Delivered) or Delivered(events=0)).events >= member.job.events

        if self._notifies:
            await read_until(member.store, key, wanted=is_done)

    async def _last_events(self, job: Job) -> tuple[Event, ...]:
        member = self._member
        keys = [member.keys.event(number + 1) for number in range(job.events)[-REPORTED_EVENTS:]]
        with contextlib.suppress(StoreError):
            found = await member.store.read(*keys)
            return tuple(event for key in keys if (event := found.get(key, Event)))
        return ()
