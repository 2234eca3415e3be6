"""Pure: what follows from the workers' comparison of the step that a restart has repeated.

An inexact resume is announced, and the job goes on. But other outputs from the same inputs suggest
that the weights or the code are wrong. The workers then halt, and the step is tried once more in
cold workers. If it differs there too, the job fails, unless outputs have never been seen to repeat
on that hardware: the routing of experts and FP8 can differ innocently.
"""

from dataclasses import replace

from rendezvous.core.account.replay import ENDS_OF_A_ROUND
from rendezvous.core.gang import Decision, Gang
from rendezvous.core.updates import TRIAL_STEPS
from rendezvous.records.base import FrozenModel
from rendezvous.records.faults import Stop, stop_for
from rendezvous.records.job import Event, Job
from rendezvous.records.state import Resume, ResumeChecks
from rendezvous.util.text import counted

_KEPT_HARDWARE = 8
_ADVICE = (
    "an earlier resume was exact on the same hardware, so the code or the weights have changed. "
    "Undo the change, and run the job again"
)


class ResumeRules(FrozenModel):
    """What the workers of a round are to do. They halt only if the arbiter will end the round."""

    is_checked: bool = True
    retries: bool = True  # Halt at other outputs, so that the step is tried cold.
    fails_on: tuple[str, ...] = ()  # On this hardware, halt so that the job fails.
    # For an update. See `core.updates`.
    version: int = 0  # of the code that is on trial
    trial_until: int = 0  # Up to this step, the workers keep the snapshot that they have restored.
    undone_version: int = 0  # Its snapshots are discarded.
    undone_steps: tuple[int, ...] = ()  # Their checkpoints are that version's too.
    # These two say how often snapshots are worth taking.
    faults: int = 0
    trained: float = 0.0  # seconds, with the steps that were repeated


def rules(job: Job) -> ResumeRules:
    checks, code = job.resume_checks, job.code
    update, undo = code.update, code.undo
    seconds = job.account.seconds if job.account else {}
    return ResumeRules(
        faults=job.counters.faults,
        trained=seconds.get("training", 0.0) + seconds.get("redone", 0.0),
        # The step's first run may have been with other code.
        is_checked=not (update or undo or (job.cause and job.cause.order == "restart")),
        version=code.current.round if update and code.current else 0,
        trial_until=update.step + TRIAL_STEPS if update else 0,
        undone_version=undo.version if undo else 0,
        undone_steps=tuple(range(undo.step + 1, undo.step + TRIAL_STEPS + 1))
        if undo and undo.step
        else (),
        retries=not (checks.is_retrying or checks.outputs_vary),
        fails_on=checks.exact_on if checks.is_retrying else (),
    )


def why_cold(job: Job) -> str:
    """Why every worker of this round must be a new process that is not forked, if so."""
    checks = job.resume_checks
    if checks.is_retrying:
        return "the last restart gave other outputs from the same inputs"
    return "only a cold restart has given the same outputs" if checks.needs_cold_starts else ""


def reported(gang: Gang) -> Resume | None:
    """What the present round has restored, as far as is known."""
    resumes = [r.resume for r in gang.reports.values() if r.resume and r.round == gang.job.round]
    return max(resumes, key=lambda resume: resume.resumed == "inexact", default=None)


def with_resume(gang: Gang, decision: Decision) -> Decision:
    """Keep the round's resume in the event that ends it, as the reports will be overwritten."""
    events = tuple(
        event.replace(resume=reported(gang))
        if event.type in ENDS_OF_A_ROUND and event.round == gang.job.round
        else event
        for event in decision.events
    )
    return replace(decision, events=events)


def announce(gang: Gang) -> Decision | None:
    job, checks, resume = gang.job, gang.job.resume_checks, reported(gang)
    if resume is None or resume.resumed == "unchecked":
        return None
    if checks.last_inexact_round == job.round and not (
        resume.has_halted and job.phase == "running"
    ):
        return None  # The resume has been announced, and nobody waits for more.
    if not resume.has_other_outputs:
        checks = checks.replace(
            is_retrying=False, needs_cold_starts=checks.needs_cold_starts or checks.is_retrying
        )
    if resume.resumed == "exact":
        # An exact resume at step 0 proves little, because nothing has had the time to drift.
        exact_on = dict.fromkeys([*checks.exact_on, *([resume.hardware] if resume.step else [])])
        checks = checks.replace(exact_on=tuple(exact_on)[-_KEPT_HARDWARE:], outputs_vary=False)
        return None if checks == job.resume_checks else Decision(job.replace(resume_checks=checks))

    checks = checks.replace(last_inexact_round=job.round)
    message = f"round {job.round} has RESUMED INEXACTLY at step {resume.step}: {resume.difference}"
    event = Event(type="resumed_inexactly", round=job.round, message=message)
    job = _halt(job, checks, resume) if resume.has_halted else _go_on(job, checks, resume, message)
    return Decision(job, events=(event,))


def _halt(job: Job, checks: ResumeChecks, resume: Resume) -> Job:
    is_fatal = checks.is_retrying
    cause = stop_for(
        "other_outputs",
        error=f"the step after step {resume.step} gave other outputs when it was repeated"
        + (", also in cold workers" if is_fatal else ""),
        fatal=is_fatal,
        advice=_ADVICE if is_fatal else "",
    )
    job = job.replace(resume_checks=checks.replace(is_retrying=True))
    if job.phase != "running":
        return job
    reason = f"stopping round {job.round}: {cause}."
    return job.replace(phase="restarting", stop=Stop(), cause=cause, reason=reason)


def _go_on(job: Job, checks: ResumeChecks, resume: Resume, message: str) -> Job:
    if earlier := checks.inexact_resumes:
        message += (
            f" Before that, the job had continued after {counted(earlier, 'inexact resume')}."
        )
    checks = checks.replace(inexact_resumes=earlier + 1, warning=message)
    if resume.has_other_outputs:
        checks = checks.replace(is_retrying=False, outputs_vary=True)
    return job.replace(resume_checks=checks)
