"""Checks a rollback before it is ordered, and finds its outcome."""

from elastic_agent.client.views import View
from rendezvous.core import rollbacks
from rendezvous.errors import ResilientError, UsageError
from rendezvous.records.bad_steps import RollbackOrder
from rendezvous.records.job import Event


def order_for(step: int, skip: tuple[int, int] | None) -> RollbackOrder:
    try:
        wanted = RollbackOrder(step=step, skip=skip)
    except ValueError:
        raise UsageError(
            f"the step is {step!r}, and the steps to skip are {skip!r}. Give a whole number, and "
            "optionally a pair of the first and the last step to skip."
        ) from None
    if wanted.skip and not wanted.step < wanted.skip[0] <= wanted.skip[1]:
        raise UsageError(
            "cannot skip steps {} to {}. ".format(*wanted.skip)
            + f"Give a range that begins after step {wanted.step}, with the lower step first."
        )
    return wanted


def check(view: View, wanted: RollbackOrder) -> None:
    """Raise unless the job can roll back to that step now."""
    job_id, kept = view.job_id, rollbacks.kept_steps(view.gang)
    if not view.is_live or view.job.shutdown.ordered_to_stop is not None:
        state = "being stopped" if view.is_live else view.phase
        raise ResilientError(f"job {job_id} is {state}, and only a running job can roll back.")
    if pending := view.job.bad_steps.rollback:
        raise ResilientError(
            f"job {job_id} is still rolling back to step {pending.step}. Nothing was changed."
        )
    if view.job.code.update:
        raise ResilientError(
            f"job {job_id} is still trying out edited code. Roll back after its first few steps."
        )
    if wanted.step not in kept:
        listed = f"It keeps these steps: {', '.join(map(str, kept))}"
        none = "It has reported none: a rollback needs a script with snapshots and checkpoints"
        raise ResilientError(
            f"job {job_id} has no checkpoint of step {wanted.step}. {listed if kept else none}. "
            "Nothing was changed."
        )


def outcome(view: View, after: int) -> Event | None:
    """Return the first event about a rollback whose number is above `after`."""
    outcomes = (e for e in view.events if e.type in ("rolled_back", "rollback_failed"))
    return next((event for event in outcomes if event.number > after), None)
