"""Pure: the ranks that hold the others up, and whether their node or the script is why.

In a gang that moves in step, every rank takes as long over a step as the slowest. What the others
do not need of that time they spend waiting in collectives. So the share of time in which a rank
does not wait is in proportion to its own time for a step.
"""

import math
from collections.abc import Mapping
from statistics import median_low

from rendezvous.core import node_history
from rendezvous.core.gang import Decision, Gang, Limits, cleared
from rendezvous.records.agents import Pace, Seat
from rendezvous.records.faults import Fault
from rendezvous.records.job import Event, Job
from rendezvous.records.nodes import Straggler

# If more seats than this are slow, the cause is probably the job and not the hardware. Only the
# slowest are then named, and none is replaced.
MAX_NAMED = 8
MAX_REMEMBERED = 32
# The shares are sampled, and among 10,000 ranks some are 4 standard errors off by chance.
STANDARD_ERRORS = 5.0


def notice(gang: Gang, limits: Limits) -> Decision | None:
    """Name the stragglers of the last window, once every seat has reported on it."""
    job = gang.job
    paces = _paces(gang)
    if not (shares := [share for pace in paces.values() for share in pace.busy.values()]):
        return None
    typical = median_low(shares)
    known = {s.seat: s for s in job.stragglers if s.goes_with != "node"}
    slow = []
    for agent, pace in paces.items():
        seat = gang.seats[agent]
        # Half the margin keeps a name on the list, so that it does not come and go with the noise.
        ratio = (1 + limits.slow_ratio) / 2 if seat.number in known else limits.slow_ratio
        is_scripts = seat.number in known and known[seat.number].goes_with == "seat"
        if pace.busy and not is_scripts and _stands_out(pace, typical, ratio):
            slow.append((seat, pace))
    slow.sort(key=lambda found: (found[0].number not in known, -max(found[1].busy.values())))
    decision = Decision(_without_recovered(gang, {seat.number for seat, _ in slow}))
    for seat, pace in slow[:MAX_NAMED]:
        decision = decision.then(_name(decision.job, seat, pace, typical))
    return decision if decision.job != job else None


def to_replace(gang: Gang, limits: Limits) -> Fault | None:
    """Return the cause of a planned stop, if a straggler's seat has a better node to go to."""
    job = gang.job
    named = job.present_stragglers
    is_full = len(named) >= MAX_NAMED or len(job.stragglers) >= MAX_REMEMBERED
    if not (limits.replaces_stragglers and named) or is_full:
        return None
    unwanted = node_history.no_better_than_a_straggler(job)
    spares = (m for m in gang.members.values() if gang.is_idle(m) and gang.is_usable(m))
    tasks = {spare.task for spare in spares if spare.node not in unwanted}
    seats = {seat.number: seat for seat in gang.seats.values()}
    if any(map(gang.has_finished, gang.seats)):
        return None
    for straggler in named:
        if (seat := seats[straggler.seat]).task in tasks:
            return seat.stop_for("straggler").replace(rank=straggler.rank)
    return None


def _paces(gang: Gang) -> Mapping[str, Pace]:
    paces: dict[str, Pace] = {}
    windows = set()
    for agent in gang.seats:
        if not ((report := gang.report(agent)) and report.pace):
            return {}
        windows.add(report.pace.window)
        paces[agent] = report.pace
    return paces if len(windows) == 1 else {}


def _stands_out(pace: Pace, typical: float, ratio: float) -> bool:
    busy = max(pace.busy.values())
    mean = (busy + typical) / 2
    error = math.sqrt(max(0, mean * (1 - mean)) / pace.samples)
    return busy >= ratio * typical and busy - typical > STANDARD_ERRORS * error


def _without_recovered(gang: Gang, slow: set[int]) -> Job:
    """Forget a node that has caught up. Remember a node whose seat has caught up elsewhere."""
    seats = {seat.number: seat for seat in gang.seats.values()}
    kept = []
    for known in gang.job.stragglers:
        seat = seats[known.seat]
        # Only the seat's very next node can show that the slowness has followed the seat.
        is_comparable = seat.node == known.node or seat.since == known.round + 1
        if known.goes_with or (known.seat in slow and is_comparable):
            kept.append(known)
        elif seat.node != known.node:
            kept.append(known.replace(goes_with="node"))
    return _with_stragglers(gang.job, kept)


def _name(job: Job, seat: Seat, pace: Pace, typical: float) -> Decision:
    rank, busy = max(pace.busy.items(), key=lambda item: item[1])
    found = Straggler(node=seat.node, seat=seat.number, rank=rank, round=job.round)
    before = next((s for s in job.stragglers if s.seat == seat.number and not s.goes_with), None)
    if before and before.node == seat.node:
        same = [before.replace(round=job.round) if s is before else s for s in job.stragglers]
        return Decision(_with_stragglers(job, same))
    if before:
        job, found = cleared(job, before.node), found.replace(goes_with="seat")
        reason = (
            f"rank {rank} is as slow on {seat.node} as it was on {before.node}, so the cause is "
            f"in the script, and not in a node. Seat {seat.number} is not named or moved again."
        )
    else:
        reason = (
            f"rank {rank} on {seat.node} is a straggler: the others wait in collectives for "
            f"{1 - typical:.0%} of their time, and it waits for {1 - busy:.0%}."
        )
    others = (s for s in job.stragglers if (s.node, s.goes_with) != (seat.node, "node"))
    job = _with_stragglers(job, [*others, found][-MAX_REMEMBERED:]).replace(reason=reason)
    event = Event(type="straggler", round=job.round, message=reason)
    return Decision(job, events=(event if before else event.replace(node=seat.node),))


def _with_stragglers(job: Job, stragglers: list[Straggler]) -> Job:
    return job.with_histories(
        {
            node: job.history(node).replace(
                stragglers=tuple(s for s in stragglers if s.node == node)
            )
            for node in (*job.nodes, *(straggler.node for straggler in stragglers))
        }
    )
