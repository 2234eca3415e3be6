"""Pure: the rule of `timeouts.hang: auto`, which says whether a pause ends the round early.

A seat reports a `Pause` once its ranks have neither made progress nor worked for a limit of
`rhythm`. So a pause that may be real work never gets here. For the others:

- Clear evidence of a hang ends the round.
- An idle pause ends the round only if snapshots make a restart cheap.
- A pause at the place of an earlier guess ends nothing, because that guess was wrong.

A pause that is left alone still ends at its process group's timeout.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rendezvous.core import hangs, node_history, rhythm
from rendezvous.core.blame import blames_node, is_everywhere
from rendezvous.core.gang import Decision, Gang, Limits
from rendezvous.records.faults import Fault
from rendezvous.records.job import Event, Job
from rendezvous.records.pauses import Evidence, GroupPosition, Guess, Pause
from rendezvous.util.text import duration

# A job remembers this many guesses, with this many places each. Then it makes no more guesses.
MOST_GUESSES = 32
MOST_PLACES = 8

_STOPPED = {"stopped": "its process was stopped", "keeper stopped": "its keeper was stopped"}
_DESCRIPTIONS: dict[Evidence, str] = {
    "stopped": "a worker was stopped",
    "gpu": "a GPU was stuck",
    "collective": "all ranks waited in a collective, and no data moved",
    "idle": "no rank made progress or did any work",
}


@dataclass(frozen=True)
class Finding:
    """A pause that has passed its limit."""

    guess: Guess  # what the job is to remember if the pause ends the round
    fault: Fault
    why_costly: str = ""  # why a needless restart would do harm, if it would


def to_end(gang: Gang) -> tuple[Job, Fault] | None:
    """Return the cause with which to end the round now, and the job that remembers the guess."""
    found, learned = _find(gang), gang.job.rhythm
    if found is None or _earlier_guess(gang.job, found.guess) or _why_not_end(gang, found):
        return None
    remembered = learned.replace(guesses=(*learned.guesses, found.guess))
    return gang.job.replace(rhythm=remembered), found.fault


def follow(gang: Gang, limits: Limits) -> Decision | None:
    """While the round goes on: keep the rhythm up to date, and announce stalls and their ends."""
    job = gang.job
    learned = rhythm.learn(gang).replace(never_guesses=limits.never_guesses)
    if learned != job.rhythm:
        return Decision(job.replace(rhythm=learned))

    found = _find(gang)
    earlier = _earlier_guess(job, found.guess) if found else None
    if found and earlier and not earlier.repeated_in:
        return _retract(job, earlier, found.guess)
    is_long = hangs.idle_for(gang) >= hangs.STALLED_AFTER
    if job.is_stalled:
        goes_on = is_long or found or len(_pauses(gang)) == len(gang.seats)
        return None if goes_on else _announce(job, False, "makes progress again")
    if found and not earlier and (why := _why_not_end(gang, found)):
        return _announce(job, True, f"has stalled: {found.fault.error}. It is left alone, as {why}")
    if is_long and not to_end(gang):
        what = f"no rank has made progress for {duration(hangs.STALLED_AFTER)}"
        return _announce(job, True, f"has stalled: {what}")
    return None


def stalled_for(gang: Gang) -> float:
    """Return the seconds for which a round that has just been found stalled has been so."""
    found = _find(gang)
    return max(hangs.idle_for(gang), found.fault.unnoticed if found else 0.0)


def after_round(gang: Gang, job: Job, cause: Fault) -> Job:
    """Note the node that a guess has blamed, and forget the guesses that have proved right."""
    kept = []
    blamed = cause.node if cause.early and blames_node(cause) else ""
    for guess in job.rhythm.guesses:
        if guess.round == job.round:
            kept.append(guess.replace(node=blamed))
        elif not _was_right(gang, guess, cause):
            kept.append(guess)
    return job.replace(rhythm=job.rhythm.replace(guesses=tuple(kept)))


def why_restarts_are_costly(job: Job) -> str:
    """Say why a needless restart would do harm despite a recent snapshot, if it would."""
    if job.resume_checks.inexact_resumes:
        return "an earlier resume was not exact"
    if job.code.update or job.bad_steps.trial:
        return "this round is a trial"
    return ""


def why_no_guesses(job: Job) -> str:
    if job.rhythm.never_guesses:
        return "a rule of the policy fails the job for a hang"
    if len(job.rhythm.guesses) >= MOST_GUESSES:
        return f"the job has already guessed at {MOST_GUESSES} different pauses"
    return ""


def _why_not_end(gang: Gang, found: Finding) -> str:
    if (why := why_no_guesses(gang.job)) or found.guess.evidence != "idle":
        return why
    return found.why_costly or why_restarts_are_costly(gang.job)


def _pauses(gang: Gang) -> dict[str, Pause]:
    reports = ((agent, gang.report(agent)) for agent in gang.seats if agent in gang.members)
    return {agent: report.pause for agent, report in reports if report and report.pause}


def _find(gang: Gang) -> Finding | None:
    pauses, spec = _pauses(gang), gang.job.spec
    if not pauses:
        return None
    if stopped := _find_stopped(gang, pauses):
        return stopped
    # A finished seat whose agent has left would never report.
    has_left = sum(gang.has_finished(agent) and agent not in gang.members for agent in gang.seats)
    has_joined = any(report.has_joined for report in map(gang.report, gang.seats) if report)
    if len(pauses) + has_left < len(gang.seats) or not has_joined:
        return None
    seconds = min(pause.seconds for pause in pauses.values())
    evidence = _evidence(list(pauses.values()))
    if evidence is None or seconds < (limit := rhythm.limit(gang.job.rhythm, evidence)):
        return None
    error = f"{_DESCRIPTIONS[evidence]} for {duration(limit)}"
    fault = Fault(
        kind="hang", victim=True, timed_out=True, error=error, unnoticed=seconds, early=evidence
    )
    why_costly = ""
    if not all(pause.is_restart_cheap for pause in pauses.values()):
        why_costly = "a needless restart would repeat work that no recent snapshot holds"
    elif sum(len(p.signs) for p in pauses.values()) < spec.size * spec.workers_per_seat:
        why_costly = "a rank has finished, and a restart would repeat the end of its script"
    return Finding(_guess(gang, evidence, pauses.values()), fault, why_costly)


def _find_stopped(gang: Gang, pauses: Mapping[str, Pause]) -> Finding | None:
    """A stopped worker does no work, so what the other seats do makes no difference."""
    limit = rhythm.limit(gang.job.rhythm, "stopped")
    stopped = [
        (rank, agent, sign)
        for agent, pause in pauses.items()
        for rank, sign in pause.signs.items()
        if sign in _STOPPED and pause.seconds >= limit
    ]
    if not stopped:
        return None
    rank, agent, sign = min(stopped)
    seat = gang.seats[agent]
    nodes = {gang.seats[agent].node for _, agent, _ in stopped}
    fault = seat.fault("hang").replace(
        rank=rank,
        error=_STOPPED[sign],
        unnoticed=limit + rhythm.unusual_after(gang.job.rhythm),
        early="stopped",
        widespread=is_everywhere(len(nodes), len(gang.seats), more_than=1),
    )
    # A stopped process cannot say where it is.
    return Finding(_guess(gang, "stopped", pauses.values()).replace(places=()), fault)


def _evidence(pauses: list[Pause]) -> Evidence | None:
    signs = [sign for pause in pauses for sign in pause.signs.values()]
    if not signs or any(sign in _STOPPED for sign in signs):
        return None
    if "idle" in signs:
        return "idle"
    # If most GPUs look stuck, they are more likely to be in one long kernel or CUDA graph.
    if 0 < 2 * signs.count("gpu stuck") <= len(signs):
        return "gpu"
    has_stepped = any(pause.has_stepped for pause in pauses)
    return "collective" if has_stepped and _is_collective_blocked(pauses) else "idle"


def _is_collective_blocked(pauses: list[Pause]) -> bool:
    """Whether all ranks of some group have entered a collective that has not ended.

    No script has to do anything more for that collective to end. The ranks of other groups may
    have gone on, and wait in later collectives.
    """
    return any(
        group.ranks >= group.size and group.unfinished and group.unfinished <= group.entered
        for group in merged(pause.groups for pause in pauses).values()
    )


def merged(positions: Iterable[Mapping[str, GroupPosition]]) -> dict[str, GroupPosition]:
    """Combine the positions of several ranks or seats, by process group."""
    by_group = defaultdict(list)
    for name, position in (item for of_one in positions for item in of_one.items()):
        by_group[name].append(position)
    return {
        name: GroupPosition(
            size=max(one.size for one in found),
            ranks=sum(one.ranks for one in found),
            entered=min(one.entered for one in found),
            unfinished=min((one.unfinished for one in found if one.unfinished), default=None),
        )
        for name, found in by_group.items()
    }


def _guess(gang: Gang, evidence: Evidence, pauses: Iterable[Pause]) -> Guess:
    pauses = list(pauses)
    late = [pause for pause in pauses if "idle" in pause.signs.values()] or pauses
    places = sorted({place for pause in late for place in pause.places})
    return Guess(
        round=gang.job.round,
        evidence=evidence,
        places=tuple(places[:MOST_PLACES]),
        step=max(pause.step for pause in pauses),
        collectives=max(pause.collectives for pause in pauses),
    )


def _earlier_guess(job: Job, new: Guess) -> Guess | None:
    return next((guess for guess in job.rhythm.guesses if _is_same_place(guess, new)), None)


def _is_same_place(old: Guess, new: Guess) -> bool:
    """An idle pause is known by its place in the code, and a real fault may come at any place."""
    if old.evidence != new.evidence:
        return False
    has_same_stack = not set(old.places).isdisjoint(new.places)
    if has_same_stack and (old.evidence == "idle" or old.repeated_in):
        return True
    if old.step:
        return old.step == new.step
    if old.evidence == "stopped":
        return old.collectives == new.collectives
    # A script that resumes from its own checkpoint comes to the same place in fewer collectives.
    return has_same_stack and new.collectives <= old.collectives


def _was_right(gang: Gang, guess: Guess, cause: Fault) -> bool:
    """A guess at an idle pause is never proved right: the next such pause may be a long one."""
    if guess.evidence == "idle":
        return False
    if guess.repeated_in:
        has_not_ended = guess.repeated_in == gang.job.round and gang.job.is_stalled
        return has_not_ended and cause.kind != "preempted"
    if (progress := gang.progress) is None:
        return False
    if guess.step:
        return (progress.step or progress.trainer_step) > guess.step
    return progress.collectives > guess.collectives


def _retract(job: Job, wrong: Guess, repeat: Guess) -> Decision:
    places = tuple(dict.fromkeys(wrong.places + repeat.places))[: 2 * MOST_PLACES]
    known = wrong.replace(repeated_in=job.round, places=places, node="")
    guesses = tuple(known if guess == wrong else guess for guess in job.rhythm.guesses)
    job = node_history.take_back_blame(job, wrong.node)
    no_longer_suspect = f", and {wrong.node} is no longer blamed for it" if wrong.node else ""
    return _announce(
        job.replace(rhythm=job.rhythm.replace(guesses=guesses)),
        True,
        f"pauses at the same place as round {wrong.round}, so that was probably no hang. The job "
        f"now waits for this pause{no_longer_suspect}",
    )


def _announce(job: Job, is_stalled: bool, news: str) -> Decision:
    reason = f"round {job.round} {news}."
    event = Event(type="stalled" if is_stalled else "resumed", round=job.round, message=reason)
    return Decision(job.replace(is_stalled=is_stalled, reason=reason), events=(event,))
