"""Training steps that went wrong, the trials that find the cause, and rollbacks.

A step has the number that the script commits after it, so the first step is step 1.
"""

from typing import Literal

from rendezvous.records.base import Count, FrozenModel

StepVerdict = Literal["transient", "hardware", "data_or_model", "unknown"]
StepRange = tuple[Count, Count]  # the first and the last step
# What a rank has seen, the most telling first. "origin": the fault began on this rank, as its own
# loss or gradients show. "state": its state is wrong, perhaps through a peer. "none": it is clean.
Evidence = Literal["origin", "state", "none"]


class BadStep(FrozenModel):
    """What one or more ranks have seen of a bad step. The rank's fields are of the best witness."""

    kind: Literal["non_finite", "drift", "error"]
    after: Count  # the last commit that is known to be good
    step: Count
    seen_at: Count  # the commit at which the state was found to be wrong; `step` or later
    rank: Count
    evidence: Evidence
    what: str = ""  # such as "the loss is not finite"
    inputs: str = ""  # a digest of the rank's inputs in the step, if they were seen
    alike: Count = 1  # the ranks that have the same evidence, for the same step
    reporters: Count = 1  # all ranks that have reported


class Suspect(FrozenModel):
    """Where a bad step seems to have begun."""

    node: str
    seat: Count
    rank: Count | None = None  # None if all ranks of the job look alike


class Trial(FrozenModel):
    """Rounds repeat a bad step until its cause is known. See `core.bad_steps`."""

    bad_step: BadStep
    suspect: Suspect | None = None
    stage: Literal["same_nodes", "other_node", "older_state"] = "same_nodes"
    number: Count = 1
    restores: Count | None = None  # The round is to restore no later step than this.
    # These two are for the stage "older_state".
    verdict: StepVerdict = "unknown"  # It stands unless the older state cures the step.
    is_from_disk: bool = False


class TrialPassed(FrozenModel):
    """All ranks have repeated the bad step cleanly."""

    has_same_inputs: bool = False  # on the suspect's rank


class ScriptError(FrozenModel):
    """The last exception that a script with a `State` has raised, in case it comes again."""

    after: Count
    fingerprint: str
    suspect: Suspect
    is_blamed: bool = False  # on the suspect's node, until trials show the cause


class RollbackOrder(FrozenModel):
    step: Count
    skip: StepRange | None = None


class RollbackResult(FrozenModel):
    restored: Count  # the step from which the workers continue
    problem: str = ""  # why nothing was rolled back


class StepHistory(FrozenModel):
    """What a run remembers about its bad steps."""

    state_number: Count = 1  # which of the script's `State`s this record is about
    latest: BadStep | None = None
    trial: Trial | None = None
    script_error: ScriptError | None = None
    skipped: tuple[StepRange, ...] = ()
    skips_used: Count = 0  # the steps that count against `max_skips`
    excluded_for_drift: str = ""  # the node, if `latest` is a drift
    replicas_differ: str = ""  # a warning, once the replicas are known to differ by design
    rollback: RollbackOrder | None = None  # until the workers have carried it out
    rollback_round: Count = 0  # the last round that has reported on a rollback
    rolled_back_in: Count = 0  # The snapshots of earlier rounds no longer count.

    @property
    def skip_warning(self) -> str:
        ranges = [f"{a}" if a == b else f"{a} to {b}" for a, b in self.skipped]
        return f"the updates of these steps are SKIPPED: {', '.join(ranges)}." if ranges else ""
