"""Pure: the faults of a round, and the one among them that is its cause."""

from collections.abc import Iterable, Sequence

from rendezvous.core.gang import Gang
from rendezvous.records import Cause, Fault, Order, Seat

# The time that an agent has to answer a challenge. It can be short, because by then the agent's
# beacon has already closed a connection and refused another.
EVICTION_WAIT = 0.25
# A widespread fault on more nodes than this, and on most of them, is taken to be on all.
FEW_NODES = 4

_ORDER: dict[Cause, int] = {"node_lost": 0, "preempted": 0, "hardware": 1, "hang": 2, "crash": 3}
_VICTIM = 4
_EXCLUDED_AS: dict[Order | None, Cause] = {"mark-dead": "node_lost", "drain": "preempted"}


def worst(faults: Iterable[Fault]) -> Fault | None:
    """Return the earliest fault of the gravest kind.

    Among victims, one that timed out comes first.
    """
    return min(
        faults,
        key=lambda f: (_VICTIM, not f.timed_out) if f.victim else (_ORDER[f.kind], False),
        default=None,
    )


def cause_among(faults: Sequence[Fault]) -> Fault | None:
    cause = next((fault for fault in faults if fault.fatal), None) or worst(faults)
    if cause and cause.timed_out:
        return cause.replace(kind="hang")  # It stays a victim until `hangs` names the culprit.
    return cause


def has_culprit(cause: Fault) -> bool:
    return bool(cause.node) and not (cause.kind == "hang" and cause.victim)


def faults_of(gang: Gang, silent: Iterable[Seat], node_lost: float) -> list[Fault]:
    """The faults of the present round, the earliest first. The `silent` seats count as lost."""
    faults = []
    for agent, report in gang.reports.items():
        if agent not in gang.seats or gang.has_finished(agent):
            continue
        if report.leaving:
            faults.append(_fault("preempted", gang.seats[agent]).replace(signal=report.leaving))
        if report.fault and report.round == gang.job.round:
            faults.append(report.fault)
    faults = _unless_everywhere(faults, gang)

    unfinished = [seat for seat in gang.seats.values() if not gang.has_finished(seat.agent)]
    for seat in unfinished:
        if exclusion := gang.excluded.get(seat.node):
            fault = _fault(_EXCLUDED_AS.get(exclusion.order, "hardware"), seat)
            faults.append(fault.replace(error=exclusion.reason, order=exclusion.order))
    faults += [
        _fault("node_lost", seat).replace(
            unnoticed=EVICTION_WAIT if seat.agent in gang.evicted else node_lost
        )
        for seat in silent
        if not gang.has_finished(seat.agent)
    ]
    if len(gang.seats) < gang.job.terms.size:
        missing = set(range(gang.job.terms.size)) - {s.number for s in gang.seats.values()}
        faults.append(Fault(kind="node_lost", seat=min(missing), error="etcd lost its record"))
    return faults


def _unless_everywhere(faults: list[Fault], gang: Gang) -> list[Fault]:
    """A hardware fault on every node is not the fault of any of them."""
    nodes = {seat.node for seat in gang.seats.values()}
    broken = {fault.node for fault in faults if fault.kind == "hardware"}
    widespread = {fault.node for fault in faults if fault.kind == "hardware" and fault.widespread}
    # In a large gang, some nodes are always too slow to have met the error yet.
    if (len(nodes) > 1 and broken == nodes) or len(widespread) > max(FEW_NODES, len(nodes) / 2):
        return [
            f.replace(kind="crash", widespread=True) if f.kind == "hardware" else f for f in faults
        ]
    # With no second node to compare with, or to go on with, it is a crash like any other.
    if widespread and len(nodes) == 1 and all(m.node in nodes for m in gang.members.values()):
        return [f.replace(kind="crash", widespread=False) if f.widespread else f for f in faults]
    return faults


def _fault(kind: Cause, seat: Seat) -> Fault:
    return Fault(kind=kind, agent=seat.agent, node=seat.node, seat=seat.number)
