"""Pure: what an operator's orders change. The arbiter does the rest, as after any fault.

Each returns None if the job is already as the order wants it.
"""

from rendezvous.core import saving
from rendezvous.core.gang import Decision, Gang, announce, exclude, readmit
from rendezvous.records.faults import Order, Stop, stop_for
from rendezvous.records.job import Job
from rendezvous.records.nodes import Exclusion


def take_out(gang: Gang, exclusion: Exclusion) -> Decision | None:
    """Apply `mark-dead` or `drain`.

    Only `mark-dead` replaces an exclusion that is already there.
    """
    before = gang.excluded.get(exclusion.node)
    if before and (exclusion.order == "drain" or before.order == "mark-dead"):
        return None
    return exclude(gang, [exclusion])


def revive(gang: Gang, node: str) -> Decision | None:
    return readmit(gang, node, "by an operator") if node in gang.excluded else None


def restart(gang: Gang, round_: int, reason: str) -> Decision | None:
    """Have the next round read the user's files again.

    This ends `round_` and no later one, so that a repeated write is not a second restart.
    """
    job = gang.job.replace(
        code=gang.job.code.replace(is_outdated=True),
        bad_steps=gang.job.bad_steps.replace(trial=None),  # Edited code would prove nothing.
    )
    if job.round != round_:
        return None
    if job.phase == "running":
        return Decision(_stopping(job, "restart", reason))
    is_held = job.phase == "waiting" and job.code.changed and not gang.job.code.is_outdated
    return Decision(job) if is_held else None


def stop(gang: Gang, reason: str) -> Decision | None:
    job = gang.job
    if job.verdict or (job.shutdown.ordered_to_stop is not None and gang.members):
        return None
    job = job.replace(shutdown={"ordered_to_stop": reason})
    if not gang.members:  # With no agent left, no arbiter would complete the stop.
        return saving.conclude(gang, stopped(job))
    return Decision(_stopping(job, "stop", reason) if job.phase == "running" else job)


def stopped(job: Job) -> Decision:
    why = f" ({job.shutdown.ordered_to_stop})" if job.shutdown.ordered_to_stop else ""
    who = "" if job.shutdown.allocation_end else " by an operator"
    reason = f"the job was stopped{who} in round {job.round}{why}."
    return announce(job.replace(phase="stopped", reason=reason, cause=None, rule=None, master=None))


def _stopping(job: Job, order: Order, reason: str) -> Job:
    cause = stop_for(order, error=reason)
    reason = f"stopping round {job.round}: {cause}."
    return job.replace(phase="restarting", stop=Stop(planned=True), cause=cause, reason=reason)
