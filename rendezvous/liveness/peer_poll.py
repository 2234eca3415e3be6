"""While etcd does not answer: finding out who else has lost it, and whether its host is there."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from rendezvous.core.takeover import Answer, Call, HostState, Partition, agents_known_to
from rendezvous.core.timing import Timing
from rendezvous.records.agents import Membership
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import Condition, now, within

Ask = Callable[[Endpoint, Call], Awaitable[Answer]]


class PeerPoll:
    def __init__(
        self, membership: Membership, timing: Timing, own_call: Callable[[], Call], ask: Ask
    ) -> None:
        """`ask` raises `OSError` if no answer comes in time."""
        self.membership = membership
        self._timing, self._own_call, self._ask = timing, own_call, ask
        self._host: HostState | None = None if membership.host else "none"
        self._answers: dict[Endpoint, Answer | None] = {}  # each successor's last, if it came
        # The last call of each agent with its time, the oldest first.
        self._calls: OrderedDict[str, tuple[float, Call]] = OrderedDict()
        self._dead_from: dict[Endpoint, float] = {}  # the successors whose ports refuse calls
        self._changed = Condition()

    async def run(self) -> None:
        """Until cancelled. Each peer has a loop of its own, so a silent one delays no other."""
        await asyncio.gather(
            self._call_host(), *map(self._call_successor, self.membership.successors)
        )

    def note(self, call: Call) -> None:
        if call.membership:  # The arbiter's calls have none, and the arbiter has not lost the etcd.
            self._calls[call.agent] = (now(), call)
            self._calls.move_to_end(call.agent)

    def count_callers(self) -> int:
        self._forget_old_calls()
        return len(self._calls)

    def callers(self) -> list[Call]:
        self._forget_old_calls()
        return [call for _, call in self._calls.values()]

    def _forget_old_calls(self) -> None:
        since = now() - self._timing.caller_counts_for
        while self._calls and next(iter(self._calls.values()))[0] < since:
            self._calls.popitem(last=False)

    @property
    def dead(self) -> int:
        """How many successors have died, apart from any that may still be counted as callers."""
        return sum(since <= now() for since in self._dead_from.values())

    def backers(self, successor: Endpoint) -> set[str]:
        return {call.agent for call in self.callers() if call.backs == successor}

    def side_of(self, present: int) -> Partition:
        agents = agents_known_to([self._own_call(), *self.callers()], self._timing.node_lost)
        return Partition(
            self._timing.size, present, max(0, agents - present), self._host or "answers"
        )

    @property
    def side(self) -> Partition:
        """This agent's side, as far as any successor on it has counted."""
        return self.side_of(max([1, *(a.callers for a in self._answers.values() if a)]))

    @property
    def backed(self) -> Endpoint | None:
        """The first successor that can take over. An agent backs one, so that only one can win."""
        for successor in self.membership.successors:
            if successor not in self._answers:
                return None
            if (answer := self._answers[successor]) and answer.is_candidate:
                return successor
        return None

    async def _call_host(self) -> None:
        misses = 0
        while host := self.membership.host:
            try:
                answer = await self._ask(host, call := self._own_call())
                is_host = answer.runs_etcd and answer.follows == call.follows
                self._host, misses = "answers" if is_host else "dead", 0
            except ConnectionRefusedError:
                self._host = "dead"
            except OSError:
                # A host that has been answering may only be busy.
                misses += 1
                if self._host is None or (self._host == "answers" and misses > 1):
                    self._host = "silent"
            self._changed.notify()
            await asyncio.sleep(self._timing.call_peers_every)

    async def _call_successor(self, successor: Endpoint) -> None:
        while True:
            await self._changed.until(lambda: self._host not in (None, "answers"))
            backed = self.backed
            try:
                answer = await self._ask(successor, self._own_call().replace(backs=backed))
                self._dead_from.pop(successor, None)
            except ConnectionRefusedError:
                answer, has_answered = None, self._answers.get(successor)
                since = now() + self._timing.caller_counts_for if has_answered else -math.inf
                self._dead_from.setdefault(successor, since)
            except OSError:
                answer = None
            self._answers[successor] = answer
            self._changed.notify()
            backs_another = self._changed.until(lambda: self.backed != backed)  # noqa: B023
            await within(self._timing.call_peers_every, backs_another)
