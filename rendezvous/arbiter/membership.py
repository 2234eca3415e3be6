"""The arbiter's task of keeping the `Census` current, for agents that lose etcd."""

import asyncio

from rendezvous.arbiter.arbiter import Leadership
from rendezvous.core.takeover import census_of
from rendezvous.records import Census
from rendezvous.store import Put, retry_until_answered


async def keep_census(leadership: Leadership, *, is_embedded: bool) -> None:
    roster, member = leadership.roster, leadership.member
    while True:
        seen, job = roster.batches, leadership.job
        # While the seats are being put back, agents are absent that are about to return.
        if job and not job.restoring and not job.verdict:
            census = census_of(roster.gang(job), is_embedded=is_embedded)
            stored = roster.one(Census)
            if stored is None or census != stored.replace(serial=0):
                # The member's copy may be from an etcd that has been lost.
                serial = max(known.serial for known in (census, stored, member.census) if known)
                put = Put(leadership.keys.census, census.replace(serial=serial + 1).encode())
                await retry_until_answered(leadership.write)([put], {})
        await roster.changed.until(lambda: roster.batches != seen)  # noqa: B023
        await asyncio.sleep(member.timing.count_every)
