"""Pure: when each node of a run was last seen, and why it went.

A node that has an agent has a `NodeRecord` under its own name. Each departure is a further record,
named after the node and its last agent, so it survives the node's return and is never rewritten.
"""

from collections.abc import Set

from rendezvous.core.account import ledger
from rendezvous.core.blame import EVICTION_WAIT
from rendezvous.core.gang import Gang
from rendezvous.records.agents import AgentRecord, Seat
from rendezvous.records.nodes import NodeRecord
from rendezvous.util.text import signal_name

# A run keeps this many departures, and one more for each seat.
KEPT_DEPARTURES = 1024
# etcd restarts all leases after an outage, so a death during the outage seems to be just after it.
OUTAGE_MARGIN = 4.0


def arrival(member: AgentRecord) -> NodeRecord:
    return NodeRecord(
        run=member.run, node=member.node, agent=member.agent, first_round=member.first_round
    )


def departures(
    gang: Gang, now: float, *, node_lost: float, present: Set[str], challenged: Set[str]
) -> dict[str, NodeRecord]:
    """Return the missing departures of nodes that are not `present`, by the record's name.

    They count as noticed `now`. `challenged` are the agents that have not answered a challenge.
    """
    records = [record for record in gang.nodes.values() if record.run == gang.job.run]
    known, departed = {record.node for record in records}, _departed_agents(gang)
    # After etcd has lost its data, the seats are put back but the node records are not.
    records += [_of_seat(gang, seat) for seat in gang.seats.values() if seat.node not in known]
    return {
        f"{r.node} {r.agent}": _departure(gang, r, now, node_lost, r.agent in challenged)
        for r in records
        if r.node not in present and r.agent not in departed
    }


def backdated(record: NodeRecord, outage_began: float, outage_ended: float) -> NodeRecord:
    """Date a departure to the start of an outage, during which nobody could have noticed it."""
    if outage_began < (record.last_seen or 0) <= outage_ended + OUTAGE_MARGIN:
        return record.replace(last_seen=outage_began)
    return record


def corrections(gang: Gang, departed: dict[str, NodeRecord]) -> dict[str, NodeRecord | None]:
    """Return the records to write, by name. None deletes a record."""
    gone_agents = _departed_agents(gang) - gang.members.keys()
    changes: dict[str, NodeRecord | None] = {
        name: None
        for name, record in gang.nodes.items()
        # A departure is void if the same agent is back: it was only cut off from etcd.
        if record.run != gang.job.run
        or record.agent in (gone_agents if record.last_seen is None else gang.members)
    }
    gone = sorted((r.last_seen, name) for name, r in gang.nodes.items() if r.last_seen is not None)
    changes |= {name: None for _, name in gone[: -KEPT_DEPARTURES - gang.job.spec.size]}
    changes |= departed
    for member in gang.members.values():
        record = gang.nodes.get(member.node)
        if record is None or record.last_seen is not None or record.agent not in gang.members:
            changes[member.node] = arrival(member)
    return changes


def _departed_agents(gang: Gang) -> set[str]:
    return {record.agent for record in gang.nodes.values() if record.last_seen is not None}


def _of_seat(gang: Gang, seat: Seat) -> NodeRecord:
    return NodeRecord(run=gang.job.run, node=seat.node, agent=seat.agent, first_round=seat.since)


def _departure(
    gang: Gang, record: NodeRecord, now: float, node_lost: float, is_challenged: bool
) -> NodeRecord:
    report, takeover = gang.reports.get(record.agent), gang.takeover
    is_unwatched = gang.was_abandoned or not gang.members
    # An exclusion explains a departure only if the agent was still alive to obey it.
    exclusion = gang.excluded.get(record.node)
    has_obeyed = exclusion and not is_challenged and not (is_unwatched and exclusion.order)
    if report and report.suspended:
        why, ago = "the job was suspended", 0.0
    elif report and report.leaving:
        why, ago = f"its agent was told to stop by {signal_name(report.leaving)}", 0.0
    elif takeover and takeover.lost_seat and takeover.lost_seat.agent == record.agent:
        why, ago = "it was lost together with the job's etcd", takeover.unnoticed
    elif record.agent in gang.evicted:
        why, ago = "its agent died", EVICTION_WAIT
    elif exclusion and has_obeyed:
        why, ago = f"it was excluded: {exclusion.why}", 0.0
    elif record.first_round < gang.job.fresh_from:
        why, ago = "its agent left, as the policy has every agent re-created", 0.0
    elif is_unwatched:
        why, ago = "it fell silent together with all other agents of the job", 0.0
    else:
        why, ago = "its agent stopped responding, and its lease expired", node_lost
    moment = ledger.last_seen(gang, now) if is_unwatched else now - ago
    return record.replace(last_seen=moment, why_gone=why)
