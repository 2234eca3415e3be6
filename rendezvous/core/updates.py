"""Pure: the trial of edited code that `resilient restart` has deployed, and the way back.

During the trial the agents keep the previous code, and the workers keep the snapshot that they have
restored. If the new code fails, the next round takes up both again.
"""

from rendezvous.core.gang import Decision, Gang, RestartDecision
from rendezvous.records.code import Code, Undo
from rendezvous.records.faults import Fault
from rendezvous.records.job import Event, Job

TRIAL_STEPS = 5
# For a script whose steps cannot be seen, the trial is this many seconds of training.
TRIAL_WORK = 10.0
# For a script that shows no progress at all, the trial is this long from the start of its round.
TRIAL_AGE = 60.0
# No trial lasts for more training than this, however the script counts its steps.
LONGEST_TRIAL = 600.0


def has_passed(job: Job, *, step: int, trainer_steps: int, worked: float, age: float) -> bool:
    """Whether one seat's workers have shown that the update works.

    Args:
        step: The last step that the workers have committed, or 0.
        trainer_steps: How many steps a framework's trainer has been seen to make in this round.
        worked: The seconds for which the workers have trained.
        age: The seconds since the round began.
    """
    if (update := job.code.update) is None:
        return False
    if worked >= LONGEST_TRIAL:
        return True
    if step or update.step:
        return step > update.step + TRIAL_STEPS
    if trainer_steps or job.training.trainer_step:
        return trainer_steps > TRIAL_STEPS
    return worked >= TRIAL_WORK or (age >= TRIAL_AGE and not job.training.has_trained)


def end_trial(gang: Gang) -> Decision | None:
    """Announce that an update has passed. After the trial's steps, no snapshot can undo it."""
    job, update = gang.job, gang.job.code.update
    has_run = job.phase != "waiting" and job.code.current and job.code.current.origins
    if update is None or not has_run:
        return None
    stopped = (member for member in gang.members.values() if member.ready_for > job.round)
    steps = (member.last_round.reached for member in stopped if member.agent in gang.seats)
    is_past = max(steps, default=0) > update.step + TRIAL_STEPS
    if not (is_past or (gang.progress and gang.progress.has_passed_trial)):
        return None
    message = f"the update has passed its trial in round {job.round}."
    event = Event(type="updated", round=job.round, message=message)
    code = job.code.replace(update=None, failed_update="")
    return Decision(job.replace(code=code, reason=message), events=(event,))


def has_failed(code: Code, cause: Fault) -> bool:
    """Only a crash or a hang fails an update. A lost node or a broken GPU does not."""
    return code.update is not None and cause.kind in ("crash", "hang")


def restart_decision(job: Job) -> RestartDecision:
    assert job.code.update
    step = f" and to step {job.code.update.step}" if job.code.update.step else ""
    sentence = f"The update has failed. Restart, not counted, back to the previous code{step}"
    return RestartDecision(True, sentence, job.counters)


def after_round(ended: Job, restart: Decision, cause: Fault, reached: int) -> Decision:
    """Add to the decision that follows round `ended`, whose workers had come to step `reached`."""
    job, code = restart.job, restart.job.code
    if (update := code.update) is None:
        return (
            restart.then(Decision(job.replace(code=code.replace(undo=None))))
            if reached
            else restart
        )
    if code.current and (reached or not code.undo):
        code = code.replace(undo=Undo(version=code.current.round, step=update.step))
    job = job.replace(training={"reached": update.step})
    if not has_failed(code, cause):
        return restart.then(Decision(job.replace(code=code)))
    message = f"THE UPDATE WAS UNDONE in round {ended.round}, so the previous code runs: {cause}."
    event = Event(type="update_failed", round=ended.round, message=message, cause=cause)
    code = code.replace(current=update.previous, update=None, failed_update=message)
    return restart.then(Decision(job.replace(code=code), events=(event,)))
