"""Pure: which agents have which snapshots, by what they said when their workers last stopped."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rendezvous.core.gang import Gang
from rendezvous.records.agents import AgentRecord, Seat
from rendezvous.records.base import Endpoint
from rendezvous.records.job import Job
from rendezvous.records.state import HeldSnapshot, JobState, TimedStep

_MAX_SOURCES = 4


@dataclass(frozen=True)
class WholeSnapshot:
    """A snapshot of which every seat's part is with some living agent."""

    step: int
    version: str
    holders: tuple[AgentRecord, ...]


def holders(gang: Gang) -> list[AgentRecord]:
    """Return the agents that have snapshots and no workers that could overwrite them."""
    return [m for m in gang.members.values() if held_by(m) and gang.is_idle(m)]


def held_by(member: AgentRecord) -> tuple[HeldSnapshot, ...]:
    return member.snapshots.state.snapshots if member.snapshots.state else ()


def newest_whole(
    job: Job, members: Iterable[AgentRecord], before: float = math.inf
) -> WholeSnapshot | None:
    """Return the newest snapshot that these agents could restore together, `before` a step."""
    seats: dict[tuple[int, str], set[int]] = defaultdict(set)
    agents: dict[tuple[int, str], dict[str, AgentRecord]] = defaultdict(dict)
    for member in members:
        for held in held_by(member):
            if held.step < before and not _is_in_doubt(job, held):
                seats[held.step, held.version].add(held.seat)
                agents[held.step, held.version][member.agent] = member
    newest = max((key for key in seats if len(seats[key]) == job.spec.size), default=None)
    return WholeSnapshot(*newest, tuple(agents[newest].values())) if newest else None


def sources_by_seat(gang: Gang) -> dict[int, list[AgentRecord]]:
    """Return the agents that have each seat's snapshots, with the newest snapshot first."""
    found: dict[int, dict[str, AgentRecord]] = defaultdict(dict)
    pairs = ((held, member) for member in holders(gang) for held in held_by(member))
    for held, member in sorted(pairs, key=lambda pair: -pair[0].step):
        if held.round >= gang.job.bad_steps.rolled_back_in:
            found[held.seat].setdefault(member.agent, member)
    return {seat: list(members.values()) for seat, members in found.items()}


def sources_for(gang: Gang, former: Seat, known: list[AgentRecord]) -> tuple[Endpoint, ...]:
    """Return where the seat's next agent is to look, given the agents `known` to have its state.

    An agent that was marked dead has not said which snapshots it has, so it is the last resort.
    """
    if not known and (silent := gang.members.get(former.agent)):
        known = [silent]
    serving = [member for member in known if member.snapshots.snapshot_port][:_MAX_SOURCES]
    return tuple(member.snapshot_endpoint for member in serving)


def latest_state(gang: Gang) -> JobState:
    """Return the job's record of its state, with what the agents have said since."""
    state = gang.job.state
    news = [m.snapshots.state.progress for m in gang.members.values() if m.snapshots.state]
    if gang.progress and gang.progress.state:
        news.append(gang.progress.state)
    return state.replace(
        snapshot=_latest([state.snapshot, *(one.snapshot for one in news)]),
        checkpoint=_latest([state.checkpoint, *(one.checkpoint for one in news)]),
        has_folder=state.has_folder or any(one.has_folder for one in news),
        save_seconds=max([state.save_seconds, *(one.save_seconds for one in news)]),
    )


def saved_step(state: JobState) -> int:
    return state.checkpoint.step if state.checkpoint else 0


def reached(gang: Gang) -> int:
    """Return the last step that the present round is known to have committed, or 0."""
    job = gang.job
    if job.phase == "waiting":
        return 0
    stopped = (m.last_round.reached for m in gang.members.values() if m.ready_for == job.round + 1)
    return max([gang.progress.step if gang.progress else 0, *stopped])


def _is_in_doubt(job: Job, held: HeldSnapshot) -> bool:
    """A snapshot from edited code counts only after the edit's trial. A rollback voids all."""
    if held.round < job.bad_steps.rolled_back_in:
        return True
    code = job.code
    is_on_trial = bool(code.update and code.current and code.current.round == held.update)
    return is_on_trial or bool(code.undo and code.undo.version == held.update)


def _latest(steps: Iterable[TimedStep | None]) -> TimedStep | None:
    known = [one for one in steps if one]
    latest = max(known, key=lambda one: (one.seen_in, one.step), default=None)
    if latest is None or latest.time:
        return latest
    times = (one.time for one in known if one.step == latest.step and one.time)
    return latest.replace(time=max(times, default=None))
