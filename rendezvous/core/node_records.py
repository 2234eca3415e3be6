"""Pure: when each node of a run was last seen, and why it went."""

from collections.abc import Set
from itertools import chain

from rendezvous.core.account import ledger
from rendezvous.core.blame import EVICTION_WAIT
from rendezvous.core.gang import Gang
from rendezvous.records.agents import AgentRecord, Seat
from rendezvous.records.nodes import NodeRecord
from rendezvous.util.text import signal_name

# Besides one for each seat, the records of this many nodes that have gone are kept.
KEPT_DEPARTURES = 1024


def arrival(member: AgentRecord) -> NodeRecord:
    return NodeRecord(
        run=member.run, node=member.node, agent=member.agent, first_round=member.first_round
    )


def departures(
    gang: Gang, now: float, *, node_lost: float, present: Set[str]
) -> dict[str, NodeRecord]:
    """The nodes that are not `present` and have no record of going, as if noticed `now`."""
    records = {node: record for node, record in gang.nodes.items() if record.run == gang.job.run}
    # The records of a lost etcd are not put back, but its seats are.
    seats = (seat for seat in gang.seats.values() if seat.node not in records)
    unexplained = chain(
        (r for r in records.values() if r.node not in present and r.last_seen is None),
        (_of_seat(gang, seat) for seat in seats if seat.node not in present),
    )
    return {record.node: _departure(gang, record, now, node_lost) for record in unexplained}


def corrections(gang: Gang, departed: dict[str, NodeRecord]) -> dict[str, NodeRecord | None]:
    """The records that are to change, by node. None deletes one."""
    changes: dict[str, NodeRecord | None] = {
        node: None for node, record in gang.nodes.items() if record.run != gang.job.run
    }
    gone = sorted((r.last_seen, node) for node, r in gang.nodes.items() if r.last_seen is not None)
    changes |= {node: None for _, node in gone[: -KEPT_DEPARTURES - gang.job.spec.size]}
    changes |= departed
    for member in gang.members.values():
        record = gang.nodes.get(member.node)
        if record is None or record.last_seen is not None or record.agent not in gang.members:
            changes[member.node] = arrival(member)
    return changes


def _of_seat(gang: Gang, seat: Seat) -> NodeRecord:
    return NodeRecord(run=gang.job.run, node=seat.node, agent=seat.agent, first_round=seat.since)


def _departure(gang: Gang, record: NodeRecord, now: float, node_lost: float) -> NodeRecord:
    report, takeover = gang.reports.get(record.agent), gang.takeover
    is_unwatched = gang.was_abandoned or not gang.members
    if report and report.suspended:
        why, ago = "the job was suspended", 0.0
    elif report and report.leaving:
        why, ago = f"its agent was told to stop by {signal_name(report.leaving)}", 0.0
    elif takeover and takeover.lost_seat and takeover.lost_seat.agent == record.agent:
        why, ago = "it was lost together with the job's etcd", takeover.unnoticed
    elif record.agent in gang.evicted:
        why, ago = "its agent died", EVICTION_WAIT
    elif exclusion := gang.excluded.get(record.node):
        why, ago = f"it was excluded: {exclusion.why}", 0.0
    elif record.first_round < gang.job.fresh_from:
        why, ago = "its agent left, as the policy has every agent re-created", 0.0
    elif is_unwatched:
        why, ago = "it fell silent together with all other agents of the job", 0.0
    else:
        why, ago = "its agent fell silent, and its lease ended", node_lost
    moment = ledger.last_seen(gang, now) if is_unwatched else now - ago
    return record.replace(last_seen=moment, why_gone=why)
