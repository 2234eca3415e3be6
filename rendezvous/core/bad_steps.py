"""Pure: finds the cause of a bad step by repeating the step, and acts on the verdict.

    stage         the step is clean         the step is bad again
    same_nodes    transient                 other_node, or with no other node: unknown
    other_node    hardware                  data or model; hardware if it has followed the node
    older_state   transient                 the job fails

`older_state` comes only when the job would otherwise fail. Trials do not use the restart budget.
"""

from dataclasses import dataclass, replace

from rendezvous.core import rollbacks, sightings, snapshots, strikes
from rendezvous.core.blame import blames_node, fingerprint
from rendezvous.core.gang import (
    Decision,
    Gang,
    Limits,
    Policy,
    RestartDecision,
    exclude_for,
    readmit,
)
from rendezvous.core.ranking import rank
from rendezvous.core.resumes import reported
from rendezvous.core.sightings import Sighting
from rendezvous.records.bad_steps import BadStep, ScriptError, StepVerdict, Suspect, Trial
from rendezvous.records.faults import Fault
from rendezvous.records.job import Event, Job
from rendezvous.util.text import counted

MAX_TRIALS = 6  # for one bad step

_VERDICTS: dict[StepVerdict, str] = {
    "data_or_model": "It goes wrong on more than one node, so the cause is the data or the model",
    "unknown": "The cause is unknown, as no trial on another node was possible",
}


@dataclass(frozen=True)
class Ruling:
    """How the job continues after a round that a bad step has ended."""

    cause: Fault
    answer: RestartDecision
    decision: Decision


def after_round(gang: Gang, faults: list[Fault], cause: Fault, policy: Policy) -> Ruling | None:
    """Rule on the round if its cause is a bad step, or an exception that has come back."""
    gang = replace(gang, job=rollbacks.for_present_state(gang))
    if cause.stop_reason == "bad_step":
        sighting = sightings.of_reports(gang)
        if sighting is None or cause.kind == "hardware":  # The verdict has been given already.
            answer = RestartDecision(True, "Restart, not counted", gang.job.counters)
            return Ruling(cause, answer, Decision(gang.job))
        cause = sightings.as_fault(sighting).replace(unnoticed=cause.unnoticed)
    elif is_repeated_error(gang.job, cause, policy):
        sighting = sightings.of_errors(gang, (f for f in faults if _is_same_error(f, cause)))
        if sighting is None:
            return None
        gang, cause = replace(gang, job=_as_trial(gang.job)), cause.replace(widespread=True)
    else:
        return None
    inquiry = _Inquiry(gang, sighting, cause, policy.limits)
    return inquiry.after_drift() if sighting.bad_step.kind == "drift" else inquiry.after_bad_step()


def is_repeated_error(job: Job, cause: Fault, policy: Policy) -> bool:
    """Whether the script has raised in a trial, or in the same way and step as before."""
    history = job.bad_steps
    if cause.after_step is None or not policy.may_try_again(cause, job.counters):
        return False
    if history.trial:
        return True
    last = history.script_error
    return bool(last and (last.after, last.fingerprint) == (cause.after_step, fingerprint(cause)))


def note_error(gang: Gang, job: Job, cause: Fault) -> Job:
    """Remember the exception that has ended a round with an ordinary restart."""
    if cause.after_step is None:
        return job
    error = ScriptError(
        after=cause.after_step,
        fingerprint=fingerprint(cause),
        suspect=Suspect(node=cause.node, seat=cause.seat, rank=cause.rank),
        is_blamed=blames_node(cause),
    )
    return _with(rollbacks.for_present_state(replace(gang, job=job)), script_error=error)


def seat_to_move(gang: Gang) -> int | None:
    """Return the suspect's seat, if the next round is to try it on another node."""
    trial = gang.job.bad_steps.trial
    is_due = trial and trial.stage == "other_node" and not _has_moved(gang, trial.suspect)
    return trial.suspect.seat if is_due and trial and trial.suspect else None


def conclude_trial(gang: Gang) -> Decision | None:
    """Give the verdict once the workers have repeated the step cleanly."""
    job, trial = gang.job, gang.job.bad_steps.trial
    reports = (r for r in gang.reports.values() if r.round == job.round and r.trial_passed)
    if trial is None or (report := next(reports, None)) is None:
        return None
    bad, suspect = trial.bad_step, trial.suspect
    gang = replace(gang, job=_with(job, trial=None, script_error=None))
    if suspect and trial.stage == "other_node" and _has_moved(gang, suspect):
        why = f"step {bad.step} went wrong on it twice, and was clean on another node"
        message = f"{suspect.node} has a hardware fault: {why}."
        verdict = _announce(gang.job, bad, suspect, "hardware", message)
        return verdict.then(strikes.take_out(replace(gang, job=verdict.job), suspect.node, why))

    how = "from an older state" if trial.stage == "older_state" else "when it was repeated"
    message = f"step {bad.step} was clean {how}, so the fault was transient."
    is_exact_repeat = trial.stage == "same_nodes" and not _has_moved(gang, suspect)
    assert report.trial_passed
    if suspect and is_exact_repeat and report.trial_passed.has_same_inputs:
        job, sentence = strikes.add(gang.job, suspect.node)
        return _announce(job, bad, suspect, "transient", f"{message} {sentence}")
    return _announce(gang.job, bad, suspect, "transient", message)


class _Inquiry:
    """One decision about the bad step that has ended a round."""

    def __init__(self, gang: Gang, sighting: Sighting, cause: Fault, limits: Limits) -> None:
        self._gang, self._sighting, self._cause, self._limits = gang, sighting, cause, limits
        self._bad, self._history = sighting.bad_step, gang.job.bad_steps
        self._job = _with(gang.job, latest=self._bad, trial=None, excluded_for_drift="")
        self._trials = self._history.trial.number if self._history.trial else 0

    def after_bad_step(self) -> Ruling:
        trial, suspect = self._history.trial, self._sighting.suspect
        if trial is None or not self._is_about(trial):
            return self._begin()
        if trial.stage == "older_state":
            return self._give_up(trial.verdict, may_go_back=not trial.is_from_disk)
        if suspect is None:
            return self._act("data_or_model")
        if (before := trial.suspect) and _has_moved(self._gang, before):
            if before.seat in self._sighting.seats:
                return self._act("data_or_model")
            if self._sighting.nodes == {before.node}:
                why = f"step {self._bad.step} went wrong on it in two different seats"
                return self._exclude(suspect, why)
        if before and before.node not in self._sighting.nodes:
            return self._begin()  # One fault is no reason to suspect this node's hardware.
        if not (self._may_try and self._has_other_node(suspect)):
            return self._act("unknown")
        # Begin from the same snapshot, which a trial keeps. A later one may already be damaged.
        restores = None if self._is_first_repeat(trial) else self._restored
        # A node is guilty only if another node gets past every step that has gone wrong on it.
        bad = self._bad.replace(seen_at=max(self._bad.seen_at, trial.bad_step.step))
        trial = Trial(bad_step=bad, suspect=suspect, stage="other_node", restores=restores)
        return self._try(trial, f"with seat {suspect.seat} on another node")

    def after_drift(self) -> Ruling:
        """The workers have dropped the snapshot that differs, so a restart goes back before it."""
        before, origin = self._history.latest, self._sighting.origin
        self._job = _with(self._job, trial=self._history.trial)
        if not self._limits.allows_trials:
            return self._fail("unknown", "The cause is unknown", "max_restarts is 0")
        if before and before.kind == "drift" and self._bad.after < before.step:
            return self._accept_drift()
        if origin and any(member.node != origin.node for member in self._gang.members.values()):
            self._job = _with(self._job, excluded_for_drift=origin.node)
            why = f"rank {origin.rank}'s parameters stopped matching the other replicas'"
            return self._exclude(origin, why)
        message = f"{self._sighting}. No node can be blamed."
        return self._restart(self._announce("unknown", message), f"back to step {self._bad.after}")

    def _accept_drift(self) -> Ruling:
        warning = (
            f"REPLICAS DIFFER after step {self._bad.after}, also when the steps are repeated, so "
            "they are no longer compared. Unless the script intends that, do not trust the result."
        )
        self._job = _with(self._job, replicas_differ=warning)
        decision, node = self._announce("data_or_model", warning), self._history.excluded_for_drift
        if (exclusion := self._gang.excluded.get(node)) and not exclusion.order:
            gang = replace(self._gang, job=decision.job)
            decision = decision.then(readmit(gang, node, "as the replicas differ without it too"))
        return self._restart(decision, f"back to step {self._bad.after}")

    def _is_about(self, trial: Trial) -> bool:
        """A broken node may fail at an earlier step than before. Bad data cannot."""
        is_same_node = trial.suspect is not None and self._sighting.nodes == {trial.suspect.node}
        return is_same_node or self._bad.seen_at >= trial.bad_step.after

    def _is_first_repeat(self, trial: Trial) -> bool:
        """Whether `_as_trial` has made a trial of an ordinary round."""
        return trial.bad_step.kind == "error" and trial.stage == "same_nodes"

    def _begin(self) -> Ruling:
        if not self._may_try:
            return self._act("unknown")
        trial = Trial(bad_step=self._bad, suspect=self._sighting.origin)
        found = _announce(self._job, self._bad, trial.suspect, None, f"{self._sighting}.")
        ruling = self._try(trial, "on the same nodes")
        return replace(ruling, decision=found.then(ruling.decision))

    def _try(self, trial: Trial, how: str) -> Ruling:
        trial = trial.replace(number=self._trials + 1)
        what = f"to repeat step {self._bad.step} {how}"
        return self._restart(Decision(_with(self._job, trial=trial)), what)

    def _act(self, verdict: StepVerdict) -> Ruling:
        """Apply `bad_steps.action`."""
        if self._why_not_skip():
            return self._give_up(verdict, may_go_back=True)
        bad, history = self._bad, self._history
        self._job = _with(
            self._job,
            skipped=rollbacks.with_range(history.skipped, (bad.after + 1, bad.step)),
            skips_used=history.skips_used + bad.step - bad.after,
        )
        message = f"{self._sighting}. {_VERDICTS[verdict]}. Its update is skipped."
        return self._restart(self._announce(verdict, message), f"to skip step {bad.step}")

    def _why_not_skip(self) -> str:
        bad, history, limits = self._bad, self._history, self._limits
        if bad.kind == "error":
            return "fix the script, or the data that it reads in that step"
        if not limits.allows_trials:
            return "max_restarts is 0"
        if limits.max_skips is None:
            return "fix the cause, or set the policy's bad_steps.action to skip"
        if any(first <= bad.step <= last for first, last in history.skipped):
            return "the step goes wrong even though its update is skipped"
        if history.skips_used + bad.step - bad.after > limits.max_skips:
            return f"bad_steps.max_skips allows no more than {counted(limits.max_skips, 'skip')}"
        return ""

    def _give_up(self, verdict: StepVerdict, *, may_go_back: bool) -> Ruling:
        older = self._older_state() if may_go_back and self._may_try else None
        if older is None:
            return self._fail(verdict, _VERDICTS[verdict], self._why_not_skip())
        trial = Trial(
            bad_step=self._bad,
            suspect=self._sighting.suspect,
            stage="older_state",
            restores=older[0],
            verdict=verdict,
            is_from_disk=older[1],
        )
        return self._try(trial, f"from the older state of step {older[0]}")

    def _older_state(self) -> tuple[int, bool] | None:
        """Return the next older step, and whether it is a checkpoint.

        What has damaged one snapshot may be in the one before too, so a checkpoint comes second.
        """
        gang, trial = self._gang, self._history.trial
        on_disk = [(step, True) for step in rollbacks.kept_steps(gang) if step < self._restored]
        held = snapshots.newest_whole(gang.job, snapshots.holders(gang), before=self._restored)
        is_first = not (trial and trial.stage == "older_state")
        return max([*on_disk, *([(held.step, False)] if held and is_first else [])], default=None)

    def _fail(self, verdict: StepVerdict, sentence: str, advice: str) -> Ruling:
        decision = self._announce(verdict, f"{self._sighting}. {sentence}.")
        step = f" in step {self._bad.step}" if self._bad.kind == "error" else ""
        text = f"{sentence}. No restart after the error{step}: {advice}"
        return Ruling(self._cause, RestartDecision(False, text, self._job.counters), decision)

    def _exclude(self, suspect: Suspect, why: str) -> Ruling:
        verdict = self._announce("hardware", f"{suspect.node} has a hardware fault: {why}.")
        gang = replace(self._gang, job=verdict.job)
        excluding = exclude_for(gang, {suspect.node: why}, hardware={suspect.node})
        self._cause = self._cause.replace(
            kind="hardware", node=suspect.node, seat=suspect.seat, rank=suspect.rank
        )
        return self._restart(verdict.then(excluding), f"without {suspect.node}")

    def _restart(self, decision: Decision, purpose: str) -> Ruling:
        answer = RestartDecision(True, f"Restart, not counted, {purpose}", self._job.counters)
        return Ruling(self._cause, answer, decision)

    def _announce(self, verdict: StepVerdict, message: str) -> Decision:
        is_named = self._sighting.origin or verdict == "hardware"
        suspect = self._sighting.suspect if is_named else None
        return _announce(self._job, self._bad, suspect, verdict, message)

    @property
    def _may_try(self) -> bool:
        return self._limits.allows_trials and self._trials < MAX_TRIALS

    @property
    def _restored(self) -> int:
        return resume.step if (resume := reported(self._gang)) else 0

    def _has_other_node(self, suspect: Suspect) -> bool:
        gang = self._gang
        task = next(seat.task for seat in gang.seats.values() if seat.number == suspect.seat)
        others = (member for member in gang.members.values() if member.node != suspect.node)
        return any(member.task == task and not rank(gang, member).is_out for member in others)


def _as_trial(job: Job) -> Job:
    """Count the round that has repeated an exception as a trial, and undo what the first cost."""
    counters, first = job.counters, job.bad_steps.script_error
    job = job.replace(counters=counters.replace(repeats=counters.repeats + 1))
    if job.bad_steps.trial or first is None:
        return job
    step, node = first.after + 1, first.suspect.node
    bad = BadStep(
        kind="error", after=first.after, step=step, seen_at=step, rank=0, evidence="origin"
    )
    if first.is_blamed:
        past = job.history(node)
        past = past.replace(times_blamed=max(past.times_blamed - 1, 0), early_failures=0)
        job = job.with_histories(job.nodes | {node: past})
    job = job.replace(counters=job.counters.replace(budget_used=max(counters.budget_used - 1, 0)))
    return _with(job, trial=Trial(bad_step=bad, suspect=first.suspect), script_error=None)


def _is_same_error(fault: Fault, cause: Fault) -> bool:
    return fault.after_step == cause.after_step and fingerprint(fault) == fingerprint(cause)


def _has_moved(gang: Gang, suspect: Suspect | None) -> bool:
    seats = gang.seats.values()
    return suspect is not None and any(
        seat.number == suspect.seat and seat.node != suspect.node for seat in seats
    )


def _announce(
    job: Job, bad: BadStep, suspect: Suspect | None, verdict: StepVerdict | None, message: str
) -> Decision:
    event = Event(
        type="bad_step",
        round=job.round,
        message=message,
        step=bad.step,
        verdict=verdict,
        rank=suspect.rank if suspect else None,
        node=suspect.node if suspect else None,
    )
    return Decision(job.replace(reason=message), events=(event,))


def _with(job: Job, **changes: object) -> Job:
    return job.replace(bad_steps=job.bad_steps.replace(**changes))
