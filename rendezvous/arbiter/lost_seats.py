"""The arbiter's calls to seated agents that are unregistered, but may still be training."""

import asyncio
from collections.abc import Iterable
from functools import partial

from rendezvous.core import fencing
from rendezvous.core.gang import Decision, Gang, Limits, Wait
from rendezvous.core.takeover import Call
from rendezvous.core.timing import Timing
from rendezvous.liveness.peer_calls import Ask, Peers, PeerStatus, ask
from rendezvous.member.member import Member
from rendezvous.records.agents import Seat
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import Condition, now, within


class _LostAgent:
    """Calls one agent until `task` is cancelled."""

    def __init__(self, peers: Peers, timing: Timing, seat: Seat, call: Call) -> None:
        self._call, self._first_called_at = call, now()
        self._workers, self._ordered = PeerStatus(), Condition()
        self.task = asyncio.create_task(self._run(partial(ask, peers, timing), timing, seat))

    @property
    def contact(self) -> fencing.Contact:
        if (state := self._workers.state) in ("answers", "dead"):
            return "has_workers" if state == "answers" else "stopped"
        is_overdue = now() - self._first_called_at >= fencing.FIRST_ANSWER_WAIT
        return "silent" if state or is_overdue else "calling"

    def order_stop(self, round_: int) -> None:
        if self._call.ended < round_:
            self._call = self._call.replace(ended=round_)
            self._ordered.notify()

    async def _run(self, send: Ask, timing: Timing, seat: Seat) -> None:
        peer = Endpoint(address=seat.address, port=seat.peer_port)
        while True:
            call = self._call
            await self._workers.poll(send, peer, call, lambda a: a.has_workers)
            has_order = self._ordered.until(lambda: self._call is not call)  # noqa: B023
            await within(timing.call_peers_every, has_order)


class LostSeats:
    def __init__(self, member: Member, peers: Peers | None, limits: Limits) -> None:
        self._member, self._peers, self._limits = member, peers, limits
        self._lost: dict[str, _LostAgent] = {}
        self._held_since: float | None = None

    def close(self) -> None:
        for lost in self._lost.values():
            lost.task.cancel()

    def keep_calling(self, gang: Gang, absent: Iterable[str]) -> None:
        """Call the `absent` agents that are not known to be dead, and stop calling any others."""
        if self._peers is None:
            return
        member, wanted = self._member, {agent for agent in absent if agent not in gang.evicted}
        for agent in self._lost.keys() - wanted:
            self._lost.pop(agent).task.cancel()
        for agent in sorted(wanted - self._lost.keys()):
            call = Call(agent=member.record.agent, follows=gang.takeover, run=gang.job.run)
            self._lost[agent] = _LostAgent(self._peers, member.timing, gang.seats[agent], call)

    def stop_before(self, gang: Gang, outcome: Decision | Wait) -> Decision | Wait:
        """Return `outcome`, or a wait if the lost agents' workers have to be stopped first."""
        if isinstance(outcome, Wait) or not fencing.ends_lost_workers(outcome):
            self._held_since = None
            return outcome
        if self._held_since is None:
            self._held_since = now()
        for lost in self._lost.values():
            lost.order_stop(fencing.last_started(gang.job))
        contacts = {agent: lost.contact for agent, lost in self._lost.items()}
        wait = fencing.hold(gang, outcome, contacts, now() - self._held_since, self._limits)
        if wait is None:
            self._held_since = None
        return wait or outcome
