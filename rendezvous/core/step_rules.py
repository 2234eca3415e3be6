"""Pure: what a round's workers must know about the run's bad steps, skips and rollbacks."""

from rendezvous.records.bad_steps import RollbackOrder, StepRange, Trial
from rendezvous.records.base import FrozenModel
from rendezvous.records.job import Job


class StepRules(FrozenModel):
    is_checked: bool = True  # False with `bad_steps.action: ignore`
    compares_replicas: bool = True
    rolled_back_in: int = 0
    # The remaining fields apply only to the script's `State` with this number.
    state_number: int = 1
    trial: Trial | None = None
    skipped: tuple[StepRange, ...] = ()
    rollback: RollbackOrder | None = None
    # The first runs of these steps may have been wrong, so the resume check has no reference.
    doubtful: StepRange | None = None
    # The script has raised after this step. If that happens again, the step is tried on another
    # node, which must not begin from a newer snapshot that the suspect node has computed.
    raised_after: int = 0


def rules(job: Job, *, is_checked: bool) -> StepRules:
    history, latest = job.bad_steps, job.bad_steps.latest
    return StepRules(
        is_checked=is_checked,
        compares_replicas=not history.replicas_differ,
        rolled_back_in=history.rolled_back_in,
        state_number=history.state_number,
        trial=history.trial,
        skipped=history.skipped,
        rollback=history.rollback,
        doubtful=(latest.after + 1, latest.seen_at) if latest else None,
        raised_after=history.script_error.after if history.script_error else 0,
    )
