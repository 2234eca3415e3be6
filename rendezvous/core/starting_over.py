"""Pure: warns when a restart has sent a trainer back to step 0."""

from rendezvous.core.gang import Decision, Gang
from rendezvous.records.job import Event

PREPARE_TRAINER = "`trainer = elastic_agent.prepare_trainer(trainer)` before it trains"


def warning(round_: int, lost_steps: int) -> str:
    return (
        f"round {round_} has STARTED AGAIN FROM STEP 0, and at least {lost_steps} steps are lost: "
        "the trainer has resumed from no checkpoint. "
        f"If the script does not resume, add {PREPARE_TRAINER}."
    )


def announce(gang: Gang) -> Decision | None:
    job, progress = gang.job, gang.progress
    if not (job.training.trainer_step and progress and progress.trainer_began_afresh):
        return None
    bad = job.bad_steps.latest
    if bad and bad.after == 0 and job.training.trainer_step <= bad.seen_at:
        return None  # The first step went wrong, so no good step is lost.
    event = Event(
        type="started_over", round=job.round, message=warning(job.round, job.training.trainer_step)
    )
    return Decision(
        job.replace(training={"trainer_step": 0, "started_over": event.message}), events=(event,)
    )
