"""Asks the scheduler whether lost agents were OOM-killed. `core.oom_queries` decides when."""

from collections.abc import Awaitable, Callable, Sequence

from rendezvous.arbiter.arbiter import Leadership
from rendezvous.core import oom_queries
from rendezvous.core.blame import unnoticed
from rendezvous.records.agents import AgentRecord, OomQuery, Seat
from rendezvous.store import Put, retry_until_answered
from rendezvous.util.aio import timeout
from rendezvous.util.optional import warning_on_failure

# A scheduler hears of a container's end within this time.
REPORTED_WITHIN = 3.0
OOM_QUERY_TIMEOUT = 8.0

# Returns the evidence for each OOM-killed agent, waiting up to the given seconds for it.
QueryOom = Callable[[Sequence[Seat], float], Awaitable[dict[str, str]]]


async def run_oom_queries(query_oom: QueryOom, leadership: Leadership) -> None:
    roster, key = leadership.roster, leadership.keys.oom_query

    def is_due() -> object:
        # This runs at each of the N writes of a restart, so the cheap tests come first.
        job = leadership.job
        if not job or job.phase != "restarting":
            return False
        is_any_absent = not roster.all(Seat).keys() <= roster.all(AgentRecord).keys()
        return is_any_absent and oom_queries.due(roster.gang(job))

    while True:
        await roster.changed.until(is_due)
        assert leadership.job
        gang, revision = roster.gang(leadership.job), roster.revision_of(key)
        seats, found = oom_queries.due(gang), dict(gang.out_of_memory)
        ago = min(unnoticed(gang, seat, leadership.member.timing.node_lost) for seat in seats)
        with warning_on_failure("asking the scheduler what became of the lost agents"):
            async with timeout(OOM_QUERY_TIMEOUT):
                found |= await query_oom(seats, REPORTED_WITHIN - ago)
        asked = tuple(seat.agent for seat in seats)
        found = {agent: found[agent] for agent in asked if agent in found}
        oom_query = OomQuery(round=gang.job.round, asked=asked, out_of_memory=found)
        await retry_until_answered(leadership.write)([Put(key, oom_query.encode())], {})
        await roster.changed.until(lambda: roster.revision_of(key) != revision)  # noqa: B023
