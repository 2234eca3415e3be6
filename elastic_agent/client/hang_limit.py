"""Pure: the limit on a hang that is in force, and why, for `status`."""

from typing import Any

from elastic_agent.policy import values
from rendezvous.core import pauses, rhythm
from rendezvous.records.job import Job
from rendezvous.records.pauses import Evidence, Rhythm
from rendezvous.records.state import JobState
from rendezvous.util.text import counted, duration

_LIMITS = ("seconds", "collective_seconds", "idle_seconds")
_GROUP_TIMEOUT = "the process group's timeout"


def hang_limit(job: Job, state: JobState) -> dict[str, Any]:
    learned = job.rhythm
    setting = job.spec.policy.get("timeouts.hang", "auto")
    known = sum(bool(guess.repeated_in) for guess in learned.guesses)
    limits: dict[str, float | None] = dict.fromkeys(_LIMITS)
    if setting == "never":
        why = "none, as timeouts.hang is never"
    elif setting != "auto":
        why = f"{setting} without progress, as timeouts.hang says"
        limits = dict.fromkeys(limits, values.duration(setting))
    elif why_not := pauses.why_no_guesses(job):
        why = f"{_GROUP_TIMEOUT}, as {why_not}"
    else:
        has_snapshots = state.snapshot and not state.stall
        costly = pauses.why_restarts_are_costly(job) if has_snapshots else "there are no snapshots"
        limits = {
            "seconds": rhythm.limit(learned, "stopped"),
            "collective_seconds": rhythm.limit(learned, "collective"),
            "idle_seconds": None if costly else rhythm.limit(learned, "idle"),
        }
        why = _explain(learned, costly, known)
    return {
        "setting": setting,
        **limits,
        "why": why,
        "known_pauses": known,
    }


def _explain(learned: Rhythm, costly: str, known: int) -> str:
    def limit(evidence: Evidence) -> str:
        return duration(rhythm.limit(learned, evidence))

    shortest = limit("stopped")
    is_by_steps = rhythm.limit(learned, "stopped") > rhythm.SHORTEST_LIMIT
    steps = f" ({rhythm.STEPS} steps of {duration(learned.usual_step)})" if is_by_steps else ""
    parts = [f"{shortest}{steps} on clear evidence"]
    if limit("collective") != shortest:
        longest = duration(learned.longest_collective)
        parts.append(f"{limit('collective')} in a collective, as one has taken {longest}")
    if costly:
        parts.append(f"{_GROUP_TIMEOUT} for an idle pause, as {costly}")
    elif limit("idle") != shortest:
        longest = duration(learned.longest_idle)
        parts.append(f"{limit('idle')} for an idle pause, as one has taken {longest}")
    else:
        parts.append(f"{shortest} for an idle pause, as snapshots make a restart cheap")
    if known:
        parts.append(f"{_GROUP_TIMEOUT} for {counted(known, 'known pause')}")
    return "; ".join(parts)
