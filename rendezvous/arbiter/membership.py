"""The arbiter's task of keeping the `Membership` current, for agents that lose etcd."""

import asyncio

from rendezvous.arbiter.arbiter import Leadership
from rendezvous.core.takeover import membership_of
from rendezvous.records.agents import Membership
from rendezvous.store import Put, retry_until_answered


async def keep_membership(leadership: Leadership, *, is_embedded: bool) -> None:
    roster, member = leadership.roster, leadership.member
    while True:
        seen, job = roster.batches, leadership.job
        # Do not count while the job is being restored, as absent agents are about to return.
        if job and not job.data_loss.restoring and not job.verdict:
            membership = membership_of(roster.gang(job), is_embedded=is_embedded)
            stored = roster.one(Membership)
            if stored is None or membership != stored.replace(serial=0):
                # The serial must also exceed the member's copy, which may be from a lost etcd.
                serial = 1 + max(m.serial for m in (membership, stored, member.membership) if m)
                put = Put(leadership.keys.membership, membership.replace(serial=serial).encode())
                await retry_until_answered(leadership.write)([put], {})
        await roster.changed.until(lambda: roster.batches != seen)  # noqa: B023
        await asyncio.sleep(member.timing.count_every)
