"""Pure: a job's records as the JSON of `history`, which users' programs read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from elastic_agent.client.views import LIVE_PHASES, Json, View
from elastic_agent.reporting.events import cause_json, event_json
from rendezvous.archive import ArchivedRun, RunSummary
from rendezvous.core import resumes
from rendezvous.core.account import ledger
from rendezvous.core.account.replay import ENDS_OF_A_ROUND, progress_by_round
from rendezvous.core.account.spans import lost_by_round
from rendezvous.core.blame import blames_node
from rendezvous.core.gang import Gang
from rendezvous.records.account import Account, TimeClass
from rendezvous.records.agents import RoundProgress
from rendezvous.records.job import Event
from rendezvous.records.state import Resume


def history(view: View, now: float) -> Json:
    """The current run. Times are those of the arbiters' wall clocks, and `now` is the reader's."""
    return _history(view.job_id, view.gang, view.phase, view.events, now)


def archived_history(job_id: str, run: ArchivedRun) -> Json:
    """An earlier run, as `history` would have shown it when the next run began."""
    result = _history(job_id, run.gang, run.phase, run.events, run.replaced)
    return result | {"replaced": run.replaced}


def summary_json(summary: RunSummary) -> Json:
    fields = summary.model_dump(include={"run", "phase", "reason", "restarts"})
    return fields | _totals(summary.account)


def _history(job_id: str, gang: Gang, phase: str, events: Sequence[Event], now: float) -> Json:
    job = gang.job
    if phase == "stopped" and not job.verdict:
        now = ledger.last_seen(gang, now)  # The run ended when its last agent went.
    account, spans = ledger.read(gang, now)
    progress = progress_by_round(gang.all_progress)
    starts = {event.round: event for event in events if event.type == "started"}
    ends = {event.round: event for event in reversed(events) if event.type in ENDS_OF_A_ROUND}
    lost, trained = lost_by_round(spans), defaultdict[int, float](float)
    for span in spans:
        trained[span.round] += span.end - span.start if span.kind == "training" else 0
    last = account.until if phase in LIVE_PHASES else ledger.last_seen(gang, now)

    def entry(start: Event, end: Event | None) -> Json:
        number = start.round
        phases = _phases(lost.get(number, {}), end, progress.get(number + 1))
        resume = resumes.reported(gang) if number == job.round else None
        return {
            "round": number,
            "started": start.time,
            "ended": end.time if end else None,
            "seconds": round(max(0, (end.time if end else last) - start.time), 3),
            "trained": round(trained[number], 3),
            **_resume(number, (end and end.resume) or resume),
            "outcome": end.message if end else None,
            "cause": cause_json(end.cause) if end and end.cause else None,
            "rule": end.rule if end else None,
            "phases": {name: round(seconds, 3) for name, seconds in phases.items()},
            "time_lost": round(sum(phases.values()), 3) if phases else None,
        }

    return {
        "job": job_id,
        "run": job.run,
        "phase": phase,
        **_totals(account),
        "account": {kind: round(account.seconds.get(kind, 0), 3) for kind in get_args(TimeClass)},
        "knows_steps": bool(account.furthest_step),
        "timeline": [
            {"class": span.kind, "round": span.round, "start": span.start, "end": span.end}
            for span in spans
        ],
        "rounds": [entry(start, ends.get(number)) for number, start in starts.items()],
        "faults_by_node": _faults_by_node((end for n, end in ends.items() if n in starts), events),
        "events": [event_json(job_id, job.run, event) for event in events],
    }


def _totals(account: Account) -> Json:
    return {
        "launched": account.launched,
        "elapsed": round(account.elapsed, 3),
        "time_lost": round(account.lost, 3),
        "goodput": round(1 - account.lost / account.elapsed, 4) if account.elapsed else None,
    }


def _resume(round_: int, resume: Resume | None) -> Json:
    """What a round restored. That is unknown if the script loads its own checkpoints."""
    step, source = (resume.step, resume.source) if resume else (None, None)
    resumed = resume.resumed if resume else "unchecked" if round_ > 1 else None
    return {"restored_step": step, "restored_from": source, "resumed": resumed}


def _phases(
    lost: Mapping[TimeClass, float], end: Event | None, following: RoundProgress | None
) -> dict[str, float]:
    """Return a round's lost seconds by phase. The names are public, and not the classes'."""
    phases: dict[str, float] = {}
    is_restarted = end is not None and end.type == "restarting"
    if end and end.type == "succeeded":  # The workers' exit is no part of a restart.
        lost = {kind: seconds for kind, seconds in lost.items() if kind != "stopping"}
    if lost or is_restarted:
        phases |= {"notice": lost.get("unnoticed", 0), "stop": lost.get("stopping", 0)}
    if is_restarted:
        phases["seat"] = lost.get("waiting", 0)
    if starting := lost.get("starting"):
        phases["start"] = min(starting, following.start if following else starting)
        phases["first_collective"] = starting - phases["start"]
    return phases | {kind: seconds for kind, seconds in lost.items() if kind in ("down", "redone")}


def _faults_by_node(ends: Iterable[Event], events: Sequence[Event]) -> Json:
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    # An exception is first blamed on its node. Trials may then clear the node.
    cleared = {e.step - 1 for e in events if e.step and e.verdict not in (None, "hardware")}
    # A node that was excluded for a drift is revived in the round that shows it was innocent.
    rounds = {e.round for e in events if e.verdict == "data_or_model"}
    revived = {e.node for e in events if e.type == "revived" and e.round in rounds}
    for end in ends:
        if end.cause and end.cause.stop_reason == "bad_step" and end.cause.node in revived:
            continue
        if end.cause and blames_node(end.cause) and end.cause.after_step not in cleared:
            faults[end.cause.node][end.cause.kind] += 1
    return {node: dict(faults[node]) for node in sorted(faults, key=lambda n: -faults[n].total())}
