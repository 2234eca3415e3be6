"""Every agent stands by to be the arbiter, and keeps an eye on the one that is."""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Awaitable, Sequence

from rendezvous.arbiter.arbiter import Arbiter, Errand, Office
from rendezvous.core.gang import Judge
from rendezvous.liveness.beacon import Beacon
from rendezvous.liveness.challenge import evict_when_dead
from rendezvous.member.lease import Lease
from rendezvous.member.member import Member
from rendezvous.records import Election, Endpoint
from rendezvous.store import Put, StoreError, persistently
from rendezvous.util.aio import race

RENEW_EVERY = 1.0
# Candidates wait a random share of this, per seat, so that a large gang does not stand all at once.
STAGGER = 0.004
LONGEST_STAGGER = 3.0
LOOKOUTS = 32  # about this many agents try to keep an eye on the arbiter


class Candidate:
    def __init__(
        self, member: Member, judge: Judge, beacon: Beacon | None, errands: Sequence[Errand] = ()
    ) -> None:
        self._member = member
        self._judge, self._beacon, self._errands = judge, beacon, errands
        self._lease = Lease(member.store, member.pace.patience)

    async def run(self) -> None:
        """Run until cancelled, and then resign."""
        try:
            await self._member.flush()
            while True:
                await self._member.changed.until(lambda: not self._member.superseded)
                await self._see_out(self._member.election)
        finally:
            await self._lease.release()

    async def _see_out(self, election: Election | None) -> None:
        member = self._member

        def is_over() -> bool:
            return member.election != election or member.superseded

        duties: list[Awaitable[object]] = []
        if election is None:
            duties.append(self._stand())
        elif member.is_arbiter:
            duties.append(self._hold_office())
            office = Office(member, election)
            duties.append(Arbiter(office, self._judge, self._beacon, self._errands).run())
        elif self._beacon and random.random() * member.job.terms.size < LOOKOUTS:
            peer = (election.agent, election.beacon)
            duties.append(evict_when_dead(member.store, member.keys, self._beacon, *peer))
        await race(member.changed.until(is_over), *duties)

    async def _stand(self) -> None:
        member, key = self._member, self._member.keys.election
        await asyncio.sleep(random.random() * min(STAGGER * member.job.terms.size, LONGEST_STAGGER))
        beacon = Endpoint(address=member.presence.address, port=member.presence.beacon_port)
        election = Election(agent=member.presence.agent, term=secrets.token_hex(4), beacon=beacon)
        with contextlib.suppress(StoreError):
            await self._lease.refresh()
            await member.store.write([Put(key, election.encode(), self._lease.id)], {key: 0})
        member.look_again()
        await asyncio.sleep(RENEW_EVERY)  # Then stand again, if nobody has won.

    async def _hold_office(self) -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY)
            if not await persistently(self._lease.refresh)():
                self._member.look_again()
