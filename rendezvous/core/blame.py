"""Pure: the faults of a round, and the one among them that is its cause."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence

from rendezvous.core import sightings
from rendezvous.core.gang import Gang
from rendezvous.records.agents import Seat
from rendezvous.records.faults import Cause, Fault, stop_for
from rendezvous.records.nodes import Exclusion

# The time that an agent has to answer a challenge. It can be short, because by then the agent's
# beacon has already closed a connection and refused another.
EVICTION_WAIT = 0.25
# A widespread fault on more nodes than this, and on most of them, is taken to be on all.
FEW_NODES = 4
SIGKILL = 9

_ORDER: dict[Cause, int] = {"node_lost": 0, "preempted": 0, "hardware": 1, "hang": 2, "crash": 3}
_VICTIM = 4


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
    """Whether the node that reported the cause may only have met a bad link or a bad peer."""
    return cause.kind in ("crash", "hang") and (cause.victim or cause.network) and not cause.fatal


def blames_node(cause: Fault) -> bool:
    """Whether the cause speaks against the node that it names."""
    is_shared = cause.widespread and cause.kind != "hardware"
    return has_culprit(cause) and not is_shared and not is_unexplained(cause)


def fingerprint(fault: Fault) -> str:
    """A digest of the fault's message that ignores ranks, sizes, addresses and steps."""
    masked = re.sub(r"0x[0-9a-f]+|[0-9]+(\.[0-9]+)?( ?[KMG]iB| bytes)?", "#", fault.error)
    text = masked or f"{fault.exit_code} {fault.signal}"
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def may_be_everywhere(fault: Fault) -> bool:
    """Whether this is a worker's own error, which an outage could cause on all nodes at once."""
    return fault.kind == "crash" and not (
        fault.victim or fault.stop_reason or fault.signal == SIGKILL
    )


def is_everywhere(affected: int, total: int, *, more_than: float) -> bool:
    """Whether a fault is too common to be blamed on the nodes, seats or ranks that it affects.

    That takes all of at least two, or a majority of `more_than` a few. A majority is enough because
    the others may have been stopped before they met the fault.
    """
    return affected == total > 1 or affected > max(more_than, total / 2)


def is_on_most_nodes(cause: Fault, faults: Iterable[Fault], gang: Gang) -> bool:
    """Whether most nodes, and at least two, have failed with the cause's error."""
    if not may_be_everywhere(cause):
        return False
    wanted = fingerprint(cause)
    alike = {f.node for f in faults if may_be_everywhere(f) and fingerprint(f) == wanted}
    return is_everywhere(len(alike), len({seat.node for seat in gang.seats.values()}), more_than=1)


def faults_of(gang: Gang, silent: Iterable[Seat], node_lost: float) -> list[Fault]:
    """The faults of the present round, the earliest first. The `silent` seats count as lost."""
    # A bad step comes first, as the script may have crashed on its results.
    faults = [sightings.as_fault(found)] if (found := sightings.of_reports(gang)) else []
    for agent, report in gang.reports.items():
        if agent not in gang.seats or gang.has_finished(agent):
            continue
        if report.suspended:
            faults.insert(0, stop_for("suspended", signal=report.leaving))
        elif report.leaving:
            faults.append(gang.seats[agent].stop_for("signal").replace(signal=report.leaving))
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
    fault, report = seat.fault("hardware"), gang.report(seat.agent)
    if exclusion.order:
        fault = seat.stop_for(exclusion.order)
    elif report and report.fault:  # A worker has failed, and then the node was found unfit.
        fault = report.fault.replace(
            kind="hardware", victim=False, timed_out=False, user_code=False
        )
    return fault.replace(error=exclusion.reason, ordered_by=exclusion.ordered_by)


def _unless_everywhere(faults: list[Fault], gang: Gang) -> list[Fault]:
    """Turn hardware faults into crashes if they are everywhere, so that no node is excluded."""
    nodes = {seat.node for seat in gang.seats.values()}
    broken = {fault.node for fault in faults if fault.kind == "hardware"}
    widespread = {fault.node for fault in faults if fault.kind == "hardware" and fault.widespread}
    # For conclusive errors no majority is enough: every node must have one.
    is_on_all = is_everywhere(len(broken), len(nodes), more_than=math.inf)
    if is_on_all or is_everywhere(len(widespread), len(nodes), more_than=FEW_NODES):
        return [
            f.replace(kind="crash", widespread=True) if f.kind == "hardware" else f for f in faults
        ]
    # With no second node to compare with or to move to, treat the fault as an ordinary crash.
    if widespread and len(nodes) == 1 and all(m.node in nodes for m in gang.members.values()):
        return [f.replace(kind="crash", widespread=False) if f.widespread else f for f in faults]
    return faults
