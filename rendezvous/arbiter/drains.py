"""Applies a scheduler's list of drained nodes. `core.allocation.follow_drains` decides how."""

import time
from collections.abc import Mapping

from rendezvous.arbiter.arbiter import Leadership
from rendezvous.core.allocation import follow_drains
from rendezvous.core.writes import changes_for
from rendezvous.store import retry_until_answered


@retry_until_answered
async def apply_drains(leadership: Leadership, drained: Mapping[str, str], scheduler: str) -> None:
    while (job := leadership.job) and not (
        job.verdict or job.data_loss.restoring or job.resumed_at
    ):
        gang = leadership.roster.gang(job)
        if (decision := follow_drains(gang, drained, scheduler)) is None:
            return
        await leadership.commit(changes_for(leadership.keys, gang, decision, time.time()))
