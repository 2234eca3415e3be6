"""Pure: the limits of `timeouts.hang: auto`, and how a job learns them from its own pauses."""

from rendezvous.core.gang import Gang
from rendezvous.core.timing import WRITES_PER_SECOND
from rendezvous.records.pauses import Evidence, PastPause, Rhythm

SHORTEST_LIMIT = 30.0
STEPS = 10  # No limit is shorter than this many usual steps.
COLLECTIVE_FACTOR = 10
IDLE_FACTOR = 2
SHORTEST_UNUSUAL = SHORTEST_LIMIT / COLLECTIVE_FACTOR
# Every agent is sent the job's record, so a limit is stored only if it changes by this factor.
_NOTABLE = 1.1


def limit(rhythm: Rhythm, evidence: Evidence) -> float:
    """Return for how many seconds a pause with this evidence may last."""
    learned = {
        "collective": COLLECTIVE_FACTOR * rhythm.longest_collective,
        "idle": IDLE_FACTOR * rhythm.longest_idle,
    }
    return max(SHORTEST_LIMIT, STEPS * rhythm.usual_step, learned.get(evidence, 0.0))


def unusual_after(rhythm: Rhythm) -> float:
    """Return the length from which a pause is watched. Shorter ones hardly affect any limit."""
    return max(SHORTEST_UNUSUAL, 2 * rhythm.usual_step)


def is_worth_reporting(rhythm: Rhythm, pause: PastPause, size: int) -> bool:
    """Whether a seat's pause could raise a limit. All seats may report it, so etcd must keep up."""
    seconds = pause.end - pause.start
    learned = rhythm.replace(longest_idle=seconds)
    if pause.kind == "collective":
        learned = learned.replace(longest_collective=seconds)
    kinds: tuple[Evidence, ...] = ("idle", "collective")
    could_raise = any(limit(learned, kind) > _NOTABLE * limit(rhythm, kind) for kind in kinds)
    return could_raise and seconds >= 2 * size / WRITES_PER_SECOND


def learn(gang: Gang) -> Rhythm:
    """Return the job's rhythm, with what the agents have measured since it was stored."""
    rhythm = gang.job.rhythm
    if gang.progress and gang.progress.usual_step:
        measured = rhythm.replace(usual_step=gang.progress.usual_step)
        shorter, longer = sorted(limit(one, "stopped") for one in (rhythm, measured))
        rhythm = measured if longer > _NOTABLE * shorter else rhythm

    pauses = _past_pauses(gang)
    if not pauses:
        return rhythm
    # A seat also waits while another seat works, so only the time that all have in common counts.
    seconds = round(min(p.end for p in pauses) - max(p.start for p in pauses), 1)
    evidence: Evidence
    if all(pause.kind == "collective" for pause in pauses):
        evidence, measured = "collective", rhythm.replace(longest_collective=seconds)
    elif not _is_known(rhythm, pauses):
        evidence, measured = "idle", rhythm.replace(longest_idle=seconds)
    else:
        return rhythm  # A known pause has no short limit, so other pauses may keep theirs.
    return measured if limit(measured, evidence) > _NOTABLE * limit(rhythm, evidence) else rhythm


def _past_pauses(gang: Gang) -> list[PastPause]:
    """Return the last pause of every seat, or nothing if some seat has had none."""
    pauses = []
    for agent in gang.seats:
        report = gang.report(agent)
        if not (report and report.past_pause):
            return []
        pauses.append(report.past_pause)
    return pauses


def _is_known(rhythm: Rhythm, pauses: list[PastPause]) -> bool:
    late = [pause for pause in pauses if pause.kind == "idle"] or pauses
    places = {place for pause in late for place in pause.places}
    return any(places.intersection(guess.places) for guess in rhythm.guesses)
