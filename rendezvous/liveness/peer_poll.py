"""Polls peers while etcd is silent, to learn who else has lost it and whether its host lives."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Collection

from rendezvous.core.takeover import Answer, Call, HostState, Partition, agents_known_to
from rendezvous.core.timing import Timing
from rendezvous.liveness.peer_calls import Ask, PeerStatus
from rendezvous.records.agents import Membership
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import Condition, now, race, within


class PeerPoll:
    def __init__(
        self, membership: Membership, timing: Timing, own_call: Callable[[], Call], ask: Ask
    ) -> None:
        """`ask` raises `OSError` if no answer comes in time."""
        self.membership = membership
        self._timing, self._own_call, self._ask = timing, own_call, ask
        self._host = PeerStatus()
        self._answers: dict[Endpoint, Answer | None] = {}  # None if the last call has failed
        self._calls: dict[str, Call] = {}  # the last call from each agent
        self._called_at: OrderedDict[str, float] = OrderedDict()  # by agent, the oldest first
        self._dead_from: dict[Endpoint, float] = {}  # when a refusing successor counts as dead
        self._changed = Condition()

    async def run(self) -> None:
        """Poll until cancelled. Each peer has its own loop, so a silent peer delays no other."""
        await asyncio.gather(self._call_host(), self._call_successors())

    def note(self, call: Call) -> None:
        if call.membership:  # Skip the arbiter's calls, which have none: it still has etcd.
            self._calls[call.agent], self._called_at[call.agent] = call, now()
            self._called_at.move_to_end(call.agent)
            self._catch_up(call.membership)

    def _catch_up(self, other: Membership) -> None:
        """Vote by a peer's newer membership, as two orders of successors could split the votes.

        Only records from the same embedded etcd are compared. With an external etcd, the record
        names no host, and nobody votes.
        """
        own = self.membership
        is_of_same_etcd = other.run == own.run and other.host and own.host in (None, other.host)
        if is_of_same_etcd and other.serial > own.serial:
            self.membership = other
            self._changed.notify()

    @property
    def callers(self) -> Collection[Call]:
        """The last call of each agent that has called recently."""
        since = now() - self._timing.caller_counts_for
        while self._called_at and next(iter(self._called_at.values())) < since:
            del self._calls[self._called_at.popitem(last=False)[0]]
        return self._calls.values()

    @property
    def dead(self) -> int:
        """How many successors have died, apart from any that may still be counted as callers."""
        return sum(since <= now() for since in self._dead_from.values())

    def backers(self, successor: Endpoint) -> set[str]:
        return {call.agent for call in self.callers if call.backs == successor}

    def partition_of(self, present: int) -> Partition:
        agents = agents_known_to([self._own_call(), *self.callers], self._timing.node_lost)
        absent = max(0, agents - present)
        return Partition(self._timing.size, present, absent, self._host_state or "answers")

    @property
    def partition(self) -> Partition:
        """This agent's partition, going by the most callers that any successor has counted."""
        return self.partition_of(max([1, *(a.callers for a in self._answers.values() if a)]))

    @property
    def backed(self) -> Endpoint | None:
        """The first successor that can take over. Each agent backs only one, so two cannot win."""
        for successor in self.membership.successors:
            if successor not in self._answers:
                return None
            if (answer := self._answers[successor]) and answer.is_candidate:
                return successor
        return None

    @property
    def has_no_candidate(self) -> bool:
        """Whether every successor is out of reach, or has lost etcd too and cannot take over."""
        has_called_all = self._answers.keys() == set(self.membership.successors)
        if self._host_state in (None, "answers") or not has_called_all:
            return False
        # A successor that still reaches etcd counts no callers.
        return not any(a and (a.is_candidate or not a.callers) for a in self._answers.values())

    @property
    def _host_state(self) -> HostState | None:
        """None until the first call to the host has ended."""
        if self.membership.host is None:
            return "none"
        return self._host.state or ("silent" if self._host.misses else None)

    async def _call_host(self) -> None:
        await self._changed.until(lambda: self.membership.host)
        while host := self.membership.host:
            await self._host.poll(self._ask, host, self._own_call(), lambda a: a.runs_etcd)
            self._changed.notify()
            await asyncio.sleep(self._timing.call_peers_every)

    async def _call_successors(self) -> None:
        while True:
            known = self.membership
            is_outdated = self._changed.until(lambda: self.membership is not known)  # noqa: B023
            await race(is_outdated, *map(self._call_successor, known.successors))
            self._answers.clear()

    async def _call_successor(self, successor: Endpoint) -> None:
        while True:
            await self._changed.until(lambda: self._host_state not in (None, "answers"))
            backed = self.backed
            call = self._own_call().replace(backs=backed)
            try:
                answer = await self._ask(successor, call)
                self._dead_from.pop(successor, None)
            except ConnectionRefusedError:
                answer, has_answered = None, self._answers.get(successor)
                since = now() + self._timing.caller_counts_for if has_answered else -math.inf
                self._dead_from.setdefault(successor, since)
            except OSError:
                answer = None
            self._answers[successor] = answer
            if answer and answer.membership and answer.follows == call.follows:
                self._catch_up(answer.membership)
            self._changed.notify()
            backs_another = self._changed.until(lambda: self.backed != backed)  # noqa: B023
            await within(self._timing.call_peers_every, backs_another)
