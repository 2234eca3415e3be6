"""Pure: whether the gang has stopped making progress, and which rank the others wait for.

Point-to-point traffic skews the counts of collectives. So a hang is "no progress anywhere", and the
counts only serve to name the culprit.
"""

from collections.abc import Iterable, Mapping, Sequence

from rendezvous.core.gang import Decision, Gang
from rendezvous.records import Event, Fault, RankState
from rendezvous.util.text import duration

# After this long without progress people are told, whatever the policy says.
QUIET_AFTER = 300.0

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
    ("waiting", True): "it had entered fewer collectives than the others",
}


def idle_for(gang: Gang) -> float:
    """Return for how long no rank has made progress. It is 0 until some rank can show progress."""
    # A seat that has finished counts too, since finishing is progress, and its agent reports when
    # that is long ago. If the agent has left, it never will, so it is left out.
    reports = [gang.report(a) for a in gang.seats if a in gang.members or not gang.has_finished(a)]
    has_joined = any(report.has_joined for report in map(gang.report, gang.seats) if report)
    return min((r.idle if r else 0.0 for r in reports), default=0.0) if has_joined else 0.0


def hang(gang: Gang, limit: float) -> Fault | None:
    if idle_for(gang) < limit:
        return None
    error = f"no rank made progress for {duration(limit)}"
    return Fault(kind="hang", victim=True, timed_out=True, error=error, unnoticed=limit)


def notice_quiet(gang: Gang) -> Decision | None:
    """Announce that no rank has made progress for long, or that they do again."""
    job, quiet = gang.job, idle_for(gang) >= QUIET_AFTER
    if quiet == job.quiet:
        return None
    reason = f"round {job.round} makes progress again."
    if quiet:
        reason = f"round {job.round}: no rank has made progress for {duration(QUIET_AFTER)}."
    event = Event(type="stalled" if quiet else "resumed", round=job.round, message=reason)
    return Decision(job.replace(quiet=quiet, reason=reason), events=(event,))


def by_suspicion(ranks: Sequence[RankState]) -> list[RankState]:
    """The likeliest culprit first."""
    most, order = _highest(ranks), list(_SUSPECTS)

    def place(rank_state: RankState) -> tuple[int, int]:
        kind = _kind(rank_state, most)
        unlisted = len(order) + (kind[0] == "ended")
        return order.index(kind) if kind in order else unlisted, rank_state.rank

    return sorted(ranks, key=place)


def with_culprit(gang: Gang, cause: Fault) -> Fault:
    """Return the hang `cause` as the fault of the rank that held up the others, if there is one."""
    reports = {agent: report for agent in gang.seats if (report := gang.report(agent))}
    owners = {s.rank: agent for agent, report in reports.items() for s in report.standings}
    ranks = by_suspicion([s for report in reports.values() for s in report.standings])
    if not ranks:
        return cause
    first, most = ranks[0], _highest(ranks)
    seat, why = gang.seats[owners[first.rank]], _SUSPECTS.get(_kind(first, most))
    saved = f"\nAll its threads' stacks are in {first.saved}" if first.saved else ""
    shown = cause.replace(
        agent=seat.agent,
        node=seat.node,
        seat=seat.number,
        rank=first.rank,
        detail=first.stack + saved,
    )
    # With all ranks in the same state, none stands out as the culprit.
    if why is None or _kind(first, most) == _kind(ranks[-1], most):
        return cause if cause.detail else shown
    # A rank that is behind, and itself in a collective, may be waiting for data that was lost.
    shown = shown.replace(network=_kind(first, most) == ("waiting", True))
    return shown.replace(victim=False, timed_out=False, exit_code=None, signal=None, error=why)


def _highest(ranks: Iterable[RankState]) -> dict[str, int]:
    most: dict[str, int] = {}
    for rank_state in ranks:
        for group, count in rank_state.counts.items():
            most[group] = max(count, most.get(group, 0))
    return most


def _kind(rank_state: RankState, most: Mapping[str, int]) -> tuple[str, bool]:
    if rank_state.device_stuck and rank_state.state in ("waiting", "outside"):
        return "device stuck", True
    return rank_state.state, any(count < most[group] for group, count in rank_state.counts.items())
