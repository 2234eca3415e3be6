"""Pure: the faults of a round, and the one among them that is its cause."""

from collections.abc import Iterable, Sequence

from rendezvous.gang import Gang
from rendezvous.records import Cause, Fault, Seat

_ORDER: dict[Cause, int] = {"node_lost": 0, "preempted": 0, "hardware": 1, "hang": 2, "crash": 3}
_VICTIM = 4


def worst(faults: Iterable[Fault]) -> Fault | None:
    """The fault to blame: the first of the gravest class."""
    return min(faults, key=lambda f: _VICTIM if f.victim else _ORDER[f.kind], default=None)


def cause_among(faults: Sequence[Fault]) -> Fault | None:
    cause = next((fault for fault in faults if fault.fatal), None) or worst(faults)
    if cause and all(fault.timed_out for fault in faults):
        return cause.but(kind="hang")  # It stays a victim: the culprit is unknown.
    return cause


def has_culprit(cause: Fault) -> bool:
    return not (cause.kind == "hang" and cause.victim)


def faults_of(gang: Gang, silent: Iterable[Seat]) -> list[Fault]:
    """The faults of the present round, the earliest first. The `silent` seats count as lost."""
    faults = []
    for agent, report in gang.reports.items():
        if agent not in gang.seats or gang.has_finished(agent):
            continue
        if report.leaving:
            faults.append(_fault("preempted", gang.seats[agent]).but(signal=report.leaving))
        if report.fault and report.round == gang.job.round:
            faults.append(report.fault)
    faults = _unless_everywhere(faults, {seat.node for seat in gang.seats.values()})

    faults += [_fault("node_lost", seat) for seat in silent if not gang.has_finished(seat.agent)]
    for seat in gang.seats.values():
        if exclusion := gang.excluded.get(seat.node):
            faults.append(_fault("hardware", seat).but(error=exclusion.reason))
    return faults


def _unless_everywhere(faults: list[Fault], nodes: set[str]) -> list[Fault]:
    """A hardware fault on every one of several nodes is not the fault of any of them."""
    if len(nodes) < 2 or {fault.node for fault in faults if fault.kind == "hardware"} != nodes:
        return faults
    return [f.but(kind="crash", widespread=True) if f.kind == "hardware" else f for f in faults]


def _fault(kind: Cause, seat: Seat) -> Fault:
    return Fault(kind=kind, agent=seat.agent, node=seat.node, seat=seat.number)
