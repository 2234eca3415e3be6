"""Pure: the faults of a round, and the one among them that is its cause."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from rendezvous.core.gang import Gang
from rendezvous.records.agents import Seat
from rendezvous.records.faults import Cause, Fault, Order
from rendezvous.records.nodes import Exclusion

# The time that an agent has to answer a challenge. It can be short, because by then the agent's
# beacon has already closed a connection and refused another.
EVICTION_WAIT = 0.25
# A widespread fault on more nodes than this, and on most of them, is taken to be on all.
FEW_NODES = 4
SIGKILL = 9

SUSPENSION = Fault(kind="preempted", suspended=True)
REQUEUE = SUSPENSION.replace(error="the job was requeued")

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


def is_unexplained(cause: Fault) -> bool:
    """Whether the node that has reported it may only have met a bad link or a bad peer."""
    return cause.kind in ("crash", "hang") and (cause.victim or cause.network) and not cause.fatal


def blames_node(cause: Fault) -> bool:
    """Whether the cause speaks against the node that it names."""
    is_shared = cause.widespread and cause.kind != "hardware"
    return has_culprit(cause) and not is_shared and not is_unexplained(cause)


def fingerprint(fault: Fault) -> str:
    """Names a fault, whatever rank, size, address or step its message gives."""
    masked = re.sub(r"0x[0-9a-f]+|[0-9]+(\.[0-9]+)?( ?[KMG]iB| bytes)?", "#", fault.error)
    text = masked or f"{fault.exit_code} {fault.signal}"
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def may_be_everywhere(fault: Fault) -> bool:
    """Whether it is a worker's own error, such as a file system that is away gives on all nodes."""
    return fault.kind == "crash" and not fault.victim and fault.signal != SIGKILL


def is_on_most_nodes(cause: Fault, faults: Iterable[Fault], gang: Gang) -> bool:
    """The rest may have been stopped before they came to the error. One node is not enough."""
    if not may_be_everywhere(cause):
        return False
    wanted = fingerprint(cause)
    alike = {f.node for f in faults if may_be_everywhere(f) and fingerprint(f) == wanted}
    return len(alike) > max(1, len({seat.node for seat in gang.seats.values()}) / 2)


def faults_of(gang: Gang, silent: Iterable[Seat], node_lost: float) -> list[Fault]:
    """The faults of the present round, the earliest first. The `silent` seats count as lost."""
    faults: list[Fault] = []
    for agent, report in gang.reports.items():
        if agent not in gang.seats or gang.has_finished(agent):
            continue
        if report.suspended:
            faults.insert(0, SUSPENSION.replace(signal=report.leaving))
        elif report.leaving:
            faults.append(gang.seats[agent].fault("preempted").replace(signal=report.leaving))
        if report.fault and report.round == gang.job.round:
            faults.append(report.fault)
    faults = _unless_everywhere(faults, gang)

    unfinished = [seat for seat in gang.seats.values() if not gang.has_finished(seat.agent)]
    for seat in unfinished:
        if exclusion := gang.excluded.get(seat.node):
            faults.append(_of_excluded(gang, seat, exclusion))
    faults += [
        seat.fault("node_lost").replace(unnoticed=unnoticed(gang, seat, node_lost))
        for seat in silent
        if not gang.has_finished(seat.agent)
    ]
    if len(gang.seats) < gang.job.spec.size:
        missing = set(range(gang.job.spec.size)) - {s.number for s in gang.seats.values()}
        faults.append(Fault(kind="node_lost", seat=min(missing), error="etcd lost its record"))
    return faults


def unnoticed(gang: Gang, seat: Seat, node_lost: float) -> float:
    """About how many seconds a lost seat's agent had been gone when that was noticed."""
    if gang.takeover and gang.takeover.lost_seat == seat:
        return gang.takeover.unnoticed
    return EVICTION_WAIT if seat.agent in gang.evicted else node_lost


def _of_excluded(gang: Gang, seat: Seat, exclusion: Exclusion) -> Fault:
    fault = seat.fault(_EXCLUDED_AS.get(exclusion.order, "hardware"))
    own = report.fault if (report := gang.report(seat.agent)) else None
    if own and not exclusion.order:  # A worker has failed, and then the node was found unfit.
        fault = own.replace(kind="hardware", victim=False, timed_out=False, user_code=False)
    return fault.replace(
        error=exclusion.reason, order=exclusion.order, ordered_by=exclusion.ordered_by
    )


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
