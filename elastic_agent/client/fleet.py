"""What concerns all jobs on an etcd: the exclusions that they share, and removing ended jobs."""

import logging

from elastic_agent.client.views import Json, View
from rendezvous.core.account import ledger
from rendezvous.errors import RecordError, ResilientError
from rendezvous.keys import Keys
from rendezvous.records.agents import AgentRecord
from rendezvous.records.nodes import SharedExclusion
from rendezvous.store import Delete, Store

log = logging.getLogger(__name__)


async def shared_exclusions(store: Store, keys: Keys) -> list[Json]:
    found, listed = await store.read(keys.shared_exclusions), []
    for key in found.under(keys.shared_exclusions):
        try:
            if exclusion := found.get(key, SharedExclusion):
                listed.append(exclusion.model_dump(include={"node", "reason", "job", "time"}))
        except RecordError as error:
            log.warning("passing over a record: %s", error)
    return listed


def has_ended(view: View) -> bool:
    """An agent that is still registered would put the job's record back."""
    return not view.roster.all(AgentRecord)


def idle_for(view: View, now: float) -> float:
    """The seconds since the job's verdict, or since it last had an agent."""
    last = max((event.time for event in view.events), default=0)
    return now - max(last, ledger.last_seen(view.gang, now))


async def forget(store: Store, keys: Keys, view: View) -> bool:
    """Delete an ended job's records, with its earlier runs. Return False if an agent has come."""
    if not has_ended(view):
        raise ResilientError(
            f"job {view.job_id} still has agents. End it with `resilient stop`, or wait until they "
            "have left. Nothing was changed."
        )
    expect = {keys.job: view.roster.revision_of(keys.job)}
    return await store.write([Delete(keys.root), Delete(keys.archive)], expect) is not None
