"""Pure: combines the ranks' reports of a bad step into one account of where the step went wrong."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from rendezvous.core.gang import Gang
from rendezvous.records.agents import Seat
from rendezvous.records.bad_steps import BadStep, Evidence, Suspect
from rendezvous.records.faults import Fault


@dataclass(frozen=True)
class Sighting:
    bad_step: BadStep
    nodes: frozenset[str]  # of the ranks with the best evidence
    seats: frozenset[int]  # of the same ranks
    suspect: Suspect | None  # None if all nodes look alike
    is_complete: bool  # every rank has reported

    @property
    def origin(self) -> Suspect | None:
        """The suspect, if the fault was seen to begin there and on no other node."""
        return self.suspect if self.bad_step.evidence == "origin" and len(self.nodes) == 1 else None

    def __str__(self) -> str:
        bad, suspect = self.bad_step, self.suspect
        where = "on every node"
        if suspect and suspect.rank is None:
            where = f"on all ranks of {suspect.node}"
        elif suspect:
            others = f" and {bad.alike - 1} more" if bad.alike > 1 else ""
            where = f"on rank {suspect.rank} ({suspect.node}){others}"
        if bad.kind == "drift":
            where = f", {where}" if bad.evidence == "origin" else ""
            return f"replicas have drifted apart between steps {bad.after} and {bad.step}{where}"
        return f"step {bad.step} went wrong {where}: {bad.what}"


def combined(reports: Iterable[BadStep]) -> BadStep:
    """Keep the best evidence of the earliest step. A later step only shows how the fault spread."""
    everyone = sorted(reports, key=lambda one: (_worth(one), one.rank))
    best = everyone[0]
    return best.replace(
        alike=sum(one.alike for one in everyone if _worth(one) == _worth(best)),
        reporters=sum(one.reporters for one in everyone),
    )


def of_reports(gang: Gang) -> Sighting | None:
    """Return what the workers' checks have found in the present round."""
    reports = ((seat, gang.report(agent)) for agent, seat in gang.seats.items())
    found = {seat: report.bad_step for seat, report in reports if report and report.bad_step}
    return _sighting(gang, found) if found else None


def of_errors(gang: Gang, faults: Iterable[Fault]) -> Sighting | None:
    """Return exceptions of the script as a bad step."""
    found = {
        gang.seats[fault.agent]: BadStep(
            kind="error",
            after=fault.after_step,
            step=fault.after_step + 1,
            seen_at=fault.after_step + 1,
            rank=fault.rank,
            evidence="origin",
            what=f"the script raised {fault.error}",
        )
        for fault in faults
        if fault.after_step is not None and fault.rank is not None and fault.agent in gang.seats
    }
    return _sighting(gang, found) if found else None


def as_fault(sighting: Sighting) -> Fault:
    """No node is blamed until a trial has shown the cause."""
    fault = Fault(kind="crash", stop_reason="bad_step", error=str(sighting), widespread=True)
    if origin := sighting.origin:
        return fault.replace(node=origin.node, seat=origin.seat, rank=origin.rank)
    return fault


def _worth(report: BadStep) -> tuple[bool, int, int]:
    return report.evidence == "none", report.step, get_args(Evidence).index(report.evidence)


def _sighting(gang: Gang, by_seat: Mapping[Seat, BadStep]) -> Sighting:
    bad, spec = combined(by_seat.values()), gang.job.spec
    seats = sorted(
        (seat for seat, one in by_seat.items() if _worth(one) == _worth(bad)),
        key=lambda seat: seat.number,
    )
    nodes, ranks = frozenset(seat.node for seat in seats), spec.size * spec.workers_per_seat
    is_everywhere = len(nodes) > 1 and nodes == {seat.node for seat in gang.seats.values()}
    rank = None if bad.alike == ranks > 1 else bad.rank
    suspect = Suspect(node=seats[0].node, seat=seats[0].number, rank=rank)
    numbers = frozenset(seat.number for seat in seats)
    return Sighting(bad, nodes, numbers, None if is_everywhere else suspect, bad.reporters >= ranks)
