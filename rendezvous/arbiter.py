"""The I/O of `decide`, for one term of office.

Every write is guarded by the election key, so a deposed arbiter changes nothing. It is also guarded
by the keys that each decision moves on, so one that is delayed or repeated applies at most once.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from rendezvous.aio import forever, now, race, within
from rendezvous.beacon import Beacon
from rendezvous.decide import decide
from rendezvous.gang import Decision, Gang, Judge, Wait
from rendezvous.lease import Lease
from rendezvous.liveness import evict_when_dead
from rendezvous.member import Member
from rendezvous.records import (
    Challenge,
    Delivered,
    Election,
    Endpoint,
    Event,
    Job,
    Presence,
    Progress,
    Recent,
    Report,
)
from rendezvous.roster import Roster
from rendezvous.store import MAX_CHANGES, Change, Delete, Put, persistently

Notify = Callable[[Job, Event], Awaitable[None]]

RESUMABLE_SECONDS = 30 * 60
RECENT_RENEW_EVERY = 60
KEPT_EVENTS = 256
# Housekeeping waits this long after any write, so that it is rarely in a restart's way.
TIDY_AFTER = 0.5


class Arbiter:
    def __init__(
        self, member: Member, judge: Judge, beacon: Beacon | None, notify: Notify | None
    ) -> None:
        self._member = member
        self._store, self._keys = member.store, member.keys
        self._judge, self._beacon, self._notify = judge, beacon, notify
        self._roster = Roster(member.store, member.keys)
        self._last_write = now()

    async def run(self) -> None:
        """Run until cancelled."""
        await race(
            self._roster.follow(),
            self._rule(),
            self._watch_members(),
            self._deliver_events(),
            self._mark_recent(),
        )

    def _job_in_charge(self) -> Job | None:
        me, job, election = self._member.presence, self._roster.one(Job), self._roster.one(Election)
        return (
            job if job and job.run == me.run and election and election.agent == me.agent else None
        )

    async def _rule(self) -> None:
        while True:
            await self._step()

    @persistently
    async def _step(self) -> None:
        roster, timeline = self._roster, self._member.timeline
        seen = roster.revision
        seconds = float("inf")
        if job := self._job_in_charge():
            gang = roster.gang(job)
            timeline.saw(job)
            if any(r.fault and r.round == job.round for r in gang.reports.values()):
                timeline.saw_fault()
            outcome = decide(gang, timeline.ages, self._judge)
            if isinstance(outcome, Decision):
                await self._write(self._changes(job, outcome))
                return
            seconds = outcome.seconds
            if chores := self._chores(gang, outcome):
                due_in = self._last_write + TIDY_AFTER - now()
                if due_in <= 0:
                    await self._write(chores)
                    return
                seconds = min(seconds, due_in)
        await within(max(seconds, 0.001), roster.changed.until(lambda: roster.revision != seen))

    async def _write(self, changes: list[Change]) -> None:
        """Write, and wait until the roster shows that, or whatever has prevented it."""
        keys, roster = self._keys, self._roster
        expect = {key: roster.revision_of(key) for key in (keys.election, keys.job, keys.progress)}
        self._last_write = now()
        await self._store.write(changes, expect)
        await roster.changed.until(lambda: any(roster.revision_of(k) != expect[k] for k in expect))

    def _changes(self, before: Job, decision: Decision) -> list[Change]:
        keys = self._keys
        changes: list[Change] = [Put(keys.progress, Progress().encode())]
        for move in decision.moves:
            changes.append(Put(keys.seat(move.seat.agent), move.seat.encode()))
            if move.former:
                changes.append(Delete(keys.seat(move.former.agent)))
        changes += [Put(keys.exclusion(e.node), e.encode()) for e in decision.exclusions]
        for number, event in enumerate(decision.events, start=before.events + 1):
            changes.append(
                Put(keys.event(number), event.but(number=number, time=time.time()).encode())
            )
            if number > KEPT_EVENTS:
                changes.append(Delete(keys.event(number - KEPT_EVENTS)))
        job = decision.job.but(events=before.events + len(decision.events))
        if job != before:  # Every agent wakes for this key.
            changes.append(Put(keys.job, job.encode()))
        return changes

    def _chores(self, gang: Gang, wait: Wait) -> list[Change]:
        """Say what is being waited for, and drop what is left of agents that have gone."""
        keys, roster = self._keys, self._roster
        leftovers = [
            Delete(key(agent))
            for kind, key in ((Report, keys.report), (Challenge, keys.challenge))
            for agent in roster.all(kind)
            if agent not in gang.seats and agent not in roster.all(Presence)
        ]
        progress = Progress(note=wait.reason)
        if not leftovers and progress == (roster.one(Progress) or Progress()):
            return []
        return [Put(keys.progress, progress.encode()), *leftovers[: MAX_CHANGES - 1]]

    async def _watch_members(self) -> None:
        if self._beacon is None:
            return await forever()
        lookout = partial(evict_when_dead, self._store, self._keys, self._beacon)
        members, me = self._roster.all(Presence), self._member.presence.agent
        lookouts: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                await self._roster.changed.until(lambda: members.keys() - {me} != lookouts.keys())
                for agent in [agent for agent in lookouts if agent not in members]:
                    lookouts.pop(agent).cancel()
                for agent, peer in members.items():
                    if agent != me and agent not in lookouts:
                        endpoint = Endpoint(address=peer.address, port=peer.beacon_port)
                        lookouts[agent] = asyncio.create_task(lookout(agent, endpoint))
        finally:
            for task in lookouts.values():
                task.cancel()

    async def _deliver_events(self) -> None:
        """Pass each event on, then record that. A successor repeats at most the last one."""
        if self._notify is None:
            return await forever()
        keys, roster = self._keys, self._roster
        done = 0

        def next_event() -> Event | None:
            after = max(done, (roster.one(Delivered) or Delivered(events=0)).events)
            pending = (event for event in roster.all(Event).values() if event.number > after)
            return min(pending, key=lambda event: event.number, default=None)

        while True:
            await roster.changed.until(lambda: self._job_in_charge() and next_event())
            job, event = self._job_in_charge(), next_event()
            assert job and event
            guard = {keys.election: roster.revision_of(keys.election)}
            await self._notify(job, event)
            done = event.number
            cursor = Put(keys.delivered, Delivered(events=done).encode())
            await persistently(self._store.write)([cursor], guard)

    async def _mark_recent(self) -> None:
        lease = Lease(self._store, RESUMABLE_SECONDS + RECENT_RENEW_EVERY)

        @persistently
        async def mark() -> None:
            await lease.refresh()
            await self._store.write([Put(self._keys.recent, Recent().encode(), lease.id)], {})

        while True:
            await mark()
            await asyncio.sleep(RECENT_RENEW_EVERY)
