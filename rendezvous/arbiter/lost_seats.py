"""The arbiter's calls to seated agents that are no longer registered, which may still train."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from rendezvous.core import fencing
from rendezvous.core.gang import Decision, Gang, Limits, Wait
from rendezvous.core.takeover import Call
from rendezvous.liveness.peer_calls import Peers, ask
from rendezvous.member.member import Member
from rendezvous.records.agents import Seat
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import Condition, now, within


@dataclass
class _Callee:
    call: Call  # the next one to make
    first_called_at: float
    found: fencing.Contact | None = None

    @property
    def contact(self) -> fencing.Contact:
        is_overdue = now() - self.first_called_at >= fencing.FIRST_ANSWER_WAIT
        return self.found or ("silent" if is_overdue else "calling")


class LostSeats:
    def __init__(self, member: Member, peers: Peers | None, limits: Limits) -> None:
        self._member, self._peers, self._limits = member, peers, limits
        self._callees: dict[str, _Callee] = {}  # by agent, as are the tasks
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._ordered = Condition()
        self._held_since: float | None = None

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def keep_calling(self, gang: Gang, absent: Iterable[str]) -> None:
        """Call the `absent` agents, unless they are known to be dead, and no others."""
        wanted = {a for a in absent if a not in gang.evicted and gang.seats[a].peer_port}
        for agent in self._callees.keys() - wanted:
            del self._callees[agent]
            self._tasks.pop(agent).cancel()
        if self._peers is None:
            return
        for agent in sorted(wanted - self._callees.keys()):
            call = Call(agent=self._member.record.agent, follows=gang.takeover, run=gang.job.run)
            self._callees[agent] = callee = _Callee(call, now())
            calling = self._call_forever(self._peers, gang.seats[agent], callee)
            self._tasks[agent] = asyncio.create_task(calling)

    def stop_before(self, gang: Gang, outcome: Decision | Wait) -> Decision | Wait:
        """Return `outcome`, or a wait if the lost agents' workers have to be stopped first."""
        if isinstance(outcome, Wait) or not fencing.ends_lost_workers(outcome):
            self._held_since = None
            return outcome
        if self._held_since is None:
            self._held_since = now()
        ended = fencing.last_started(gang.job)
        for callee in self._callees.values():
            if callee.call.ended < ended:
                callee.call = callee.call.replace(ended=ended)
                self._ordered.notify()
        contacts = {agent: callee.contact for agent, callee in self._callees.items()}
        wait = fencing.hold(gang, outcome, contacts, now() - self._held_since, self._limits)
        if wait is None:
            self._held_since = None
        return wait or outcome

    async def _call_forever(self, peers: Peers, seat: Seat, callee: _Callee) -> None:
        timing, misses = self._member.timing, 0
        peer = Endpoint(address=seat.address, port=seat.peer_port)
        while True:
            call = callee.call
            try:
                answer = await ask(peers, timing, peer, call)
                # An agent that has moved to another embedded etcd takes no orders from this one.
                is_running = answer.has_workers and answer.follows == call.follows
                callee.found, misses = "has_workers" if is_running else "stopped", 0
            except ConnectionRefusedError:
                callee.found = "stopped"
            except OSError:
                misses += 1
                if misses > 1 and callee.found == "has_workers":  # One miss may only mean load.
                    callee.found = "silent"
            has_order = self._ordered.until(lambda: callee.call is not call)  # noqa: B023
            await within(timing.call_peers_every, has_order)
