"""Pure: whether the gang has stopped making progress, and which rank the others wait for.

Point-to-point traffic skews the counts of collectives. So a hang is "no progress anywhere", and the
counts only serve to name the culprit.
"""

from collections.abc import Iterable, Sequence

from rendezvous.core.blame import is_everywhere
from rendezvous.core.gang import Gang
from rendezvous.records.faults import Fault, RankState
from rendezvous.util.text import duration

# After this long without progress people are told, whatever the policy says.
STALLED_AFTER = 300.0

# The likeliest culprit first, by its state and whether it is behind another rank.
_SUSPECTS: dict[tuple[str, bool], str] = {
    ("stopped", True): "its process was stopped",
    ("stopped", False): "its process was stopped",
    ("device stuck", True): "its GPU was stuck, and had not reached the next collective",
    ("silent", True): "it held the GIL, and was behind the others",
    ("outside", True): "the others waited for it in a collective",
    ("silent", False): "it held the GIL",
    ("outside", False): "it was in no collective, and made no progress",
    ("ended", True): "it had exited, and the others waited for it",
    ("ahead", True): "it was in a collective that most ranks had not reached",
    ("waiting", True): "it had entered fewer collectives than the others",
}


def idle_for(gang: Gang) -> float:
    """Return for how long no rank has made progress. It is 0 until some rank can show progress."""
    # Finishing is progress too, so a finished seat counts, and its agent reports when that was long
    # ago. A finished seat whose agent has left would never report, so it is left out.
    reports = [gang.report(a) for a in gang.seats if a in gang.members or not gang.has_finished(a)]
    has_joined = any(report.has_joined for report in map(gang.report, gang.seats) if report)
    return min((r.idle if r else 0.0 for r in reports), default=0.0) if has_joined else 0.0


def hang(gang: Gang, limit: float) -> Fault | None:
    if idle_for(gang) < limit:
        return None
    error = f"no rank made progress for {duration(limit)}"
    return Fault(kind="hang", victim=True, timed_out=True, error=error, unnoticed=limit)


def by_suspicion(ranks: Sequence[RankState]) -> list[RankState]:
    """The likeliest culprit first."""
    kinds, order = _kinds(ranks), list(_SUSPECTS)

    def place(rank_state: RankState) -> tuple[int, int]:
        kind = kinds[rank_state.rank]
        unlisted = len(order) + (kind[0] == "ended")
        return order.index(kind) if kind in order else unlisted, rank_state.rank

    return sorted(ranks, key=place)


def with_culprit(gang: Gang, cause: Fault) -> Fault:
    """Return the hang `cause` as the fault of the rank that held up the others, if there is one."""
    reports = {agent: report for agent in gang.seats if (report := gang.report(agent))}
    owners = {s.rank: agent for agent, report in reports.items() for s in report.rank_states}
    ranks = by_suspicion([s for report in reports.values() for s in report.rank_states])
    if not ranks:
        return cause
    first, kinds = ranks[0], _kinds(ranks)
    kind = kinds[first.rank]
    seat, why = gang.seats[owners[first.rank]], _SUSPECTS.get(kind)
    saved = f"\nAll its threads' stacks are in {first.saved}" if first.saved else ""
    shown = cause.replace(
        agent=seat.agent,
        node=seat.node,
        seat=seat.number,
        rank=first.rank,
        detail=first.stack + saved,
    )
    # With all ranks in the same state, none stands out as the culprit.
    if why is None or kind == kinds[ranks[-1].rank]:
        return cause if cause.detail else shown
    # A rank that is itself in a collective may be waiting for data that was lost.
    shown = shown.replace(network=kind[0] in ("waiting", "ahead"))
    return shown.replace(victim=False, timed_out=False, exit_code=None, signal=None, error=why)


def _highest(ranks: Iterable[RankState]) -> dict[str, int]:
    most: dict[str, int] = {}
    for rank_state in ranks:
        for group, count in rank_state.counts.items():
            most[group] = max(count, most.get(group, 0))
    return most


def _kinds(ranks: Sequence[RankState]) -> dict[int, tuple[str, bool]]:
    """Return each rank's state and whether it is behind the others, as `_SUSPECTS` lists them."""
    stuck = {r.rank for r in ranks if r.device_stuck and r.state in ("waiting", "outside")}
    # Collectives that are replayed from a CUDA graph are not recorded, so a GPU that waits in one
    # looks stuck. If most GPUs look stuck, they are probably waiting there for the other ranks.
    # The same holds for exactly half, if none of the other ranks can be waiting for that half.
    may_be_awaited = any(r.state in ("waiting", "silent") for r in ranks if r.rank not in stuck)
    is_half = 2 * len(stuck) == len(ranks) and not may_be_awaited
    are_waiting = is_half or is_everywhere(len(stuck), len(ranks), more_than=0)
    most = _highest(ranks)

    def kind(rank_state: RankState) -> tuple[str, bool]:
        if rank_state.rank in stuck:
            return ("waiting", False) if are_waiting else ("device stuck", True)
        if are_waiting:
            return "ahead" if rank_state.state == "waiting" else rank_state.state, True
        counts = rank_state.counts.items()
        return rank_state.state, any(count < most[group] for group, count in counts)

    return {rank_state.rank: kind(rank_state) for rank_state in ranks}
