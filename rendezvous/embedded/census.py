"""The arbiter's task with an embedded etcd: keeping the `Census` current."""

import asyncio
from collections.abc import Callable

from rendezvous.arbiter.arbiter import Leadership
from rendezvous.core.takeover import census_of
from rendezvous.records import Census
from rendezvous.store import Put, retry_until_answered


async def keep_census(last_seen: Callable[[], Census | None], leadership: Leadership) -> None:
    """`last_seen` may be from an etcd that has been lost, and the serial goes on from there."""
    roster = leadership.roster
    while True:
        seen, job = roster.batches, leadership.job
        # While the seats are being put back, agents are absent that are about to return.
        if job and not job.restoring and not job.verdict:
            census, stored = census_of(roster.gang(job)), roster.one(Census)
            if stored is None or census != stored.replace(serial=0):
                serial = max(known.serial for known in (census, stored, last_seen()) if known)
                put = Put(leadership.keys.census, census.replace(serial=serial + 1).encode())
                await retry_until_answered(leadership.write)([put], {})
        await roster.changed.until(lambda: roster.batches != seen)  # noqa: B023
        await asyncio.sleep(leadership.member.timing.count_every)
