"""Pure: an operator's rollback to a checkpoint.

The order stops the round. The next round's workers set the newer checkpoints aside, restore the
step and report back. Only then does anything else change, so a rollback that fails costs a restart
and nothing more.
"""

from collections.abc import Iterable

from rendezvous.core import snapshots
from rendezvous.core.account.replay import progress_by_round
from rendezvous.core.gang import Decision, Gang
from rendezvous.records.bad_steps import RollbackOrder, StepHistory, StepRange
from rendezvous.records.faults import Stop, stop_for
from rendezvous.records.job import Event, Job


def kept_steps(gang: Gang) -> tuple[int, ...]:
    """Return the steps of the job's checkpoints, as rank 0 has last listed them."""
    newest_first = sorted(progress_by_round(gang.all_progress).items(), reverse=True)
    states = (progress.state for _, progress in newest_first if progress.state)
    return next((state.kept for state in states if state.kept is not None), ())


def order(gang: Gang, wanted: RollbackOrder, reason: str) -> Decision | None:
    if gang.job.verdict or gang.job.bad_steps.rollback:
        return None
    job = for_present_state(gang)
    job = job.replace(bad_steps=job.bad_steps.replace(rollback=wanted, trial=None))
    cause = stop_for("rollback", error=f"to step {wanted.step}" + (reason and f": {reason}"))
    if job.phase == "restarting" and job.cause and job.cause.stop_reason == "bad_step":
        # The order leaves that step behind, so the step must not begin trials or fail the job.
        is_undecided = job.cause.kind != "hardware"
        return Decision(job.replace(cause=cause) if is_undecided else job)
    if job.phase != "running":
        return Decision(job)
    # The stop is not a planned one, as its save could push the wanted checkpoint out.
    reason = f"stopping round {job.round}: {cause}."
    return Decision(job.replace(phase="restarting", stop=Stop(), cause=cause, reason=reason))


def announce(gang: Gang) -> Decision | None:
    job, history = gang.job, gang.job.bad_steps
    results = (r.rollback for r in gang.reports.values() if r.round == job.round and r.rollback)
    # A round reports once. If an order has come since, the report is about an earlier order.
    is_news = history.rollback and history.rollback_round < job.round
    if not (is_news and history.rollback and (result := next(results, None))):
        return None
    wanted, history = history.rollback, history.replace(rollback=None, rollback_round=job.round)
    if result.problem:
        message = (
            f"THE ROLLBACK TO STEP {wanted.step} HAS FAILED: {result.problem}. Nothing was "
            f"changed, and the job continues from step {result.restored}."
        )
    else:
        skipped = with_range(history.skipped, wanted.skip) if wanted.skip else history.skipped
        history = history.replace(
            skipped=skipped, rolled_back_in=job.round, latest=None, trial=None, script_error=None
        )
        message = f"the job has rolled back to step {result.restored}"
        if result.restored != wanted.step:
            message += f", as the checkpoint of step {wanted.step} is damaged"
        message += ". Any newer checkpoints are set aside."
    event = Event(
        type="rollback_failed" if result.problem else "rolled_back",
        round=job.round,
        message=message,
        step=result.restored,
    )
    return Decision(job.replace(bad_steps=history, reason=message), events=(event,))


def unfinished(job: Job) -> tuple[Event, ...]:
    """Return an event if the job ends before its workers have reported on a rollback."""
    wanted, end = job.bad_steps.rollback, job.shutdown.allocation_end
    if wanted is None or (end and end.requeue):
        return ()
    message = (
        f"THE ROLLBACK TO STEP {wanted.step} HAS FAILED: the job ended first. No last save was "
        "made, so that this checkpoint is kept. A new launch resumes from the newest checkpoint."
    )
    return (Event(type="rollback_failed", round=job.round, message=message),)


def for_present_state(gang: Gang) -> Job:
    """Return the job, without what it remembers about the steps of the script's earlier `State`."""
    job, snapshot = gang.job, snapshots.latest_state(gang).snapshot
    number = max(snapshot.seen_in[1] if snapshot else 0, job.bad_steps.state_number)
    if number == job.bad_steps.state_number:
        return job
    lasting = {"skips_used", "replicas_differ", "rollback_round", "rolled_back_in"}
    history = StepHistory(state_number=number, **job.bad_steps.model_dump(include=lasting))
    return job.replace(bad_steps=history)


def with_range(ranges: Iterable[StepRange], new: StepRange) -> tuple[StepRange, ...]:
    """Add a range of steps, and merge the ranges that touch."""
    merged: list[StepRange] = []
    for first, last in sorted([*ranges, new]):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)
