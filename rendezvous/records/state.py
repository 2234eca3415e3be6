"""The snapshots, checkpoints and resumes of the script's `State`."""

from typing import Literal

from rendezvous.records.base import Count, Endpoint, FrozenModel


class Resume(FrozenModel):
    """What a round has restored, and how its repeated step compares with the step's first run."""

    step: Count
    source: str  # "memory", or a checkpoint's path
    resumed: Literal["exact", "inexact", "unchecked"]
    hardware: str = ""  # on which the resume was exact: the model of GPU, or "CPU"
    difference: str = ""  # what differs, and what to restore
    has_other_outputs: bool = False  # although the inputs were the same
    has_halted: bool = False  # for that reason, the workers wait for the round to be ended


class ResumeChecks(FrozenModel):
    """What a run has learned from its resumes."""

    exact_on: tuple[str, ...] = ()  # the hardware on which a resume has been exact
    is_retrying: bool = False  # A resume gave other outputs, so the next uses cold workers.
    needs_cold_starts: bool = False  # Cold workers have then given the same outputs.
    outputs_vary: bool = False  # Cold workers differed too, so they are not tried again.
    last_inexact_round: Count = 0
    inexact_resumes: Count = 0  # how many the job has gone on from
    warning: str = ""  # about the last inexact resume


class TimedStep(FrozenModel):
    step: Count
    time: float | None = None  # on an agent's wall clock; None for a checkpoint that was only found
    # The round, and which of the script's States. Later news counts, even if the step is lower.
    seen_in: tuple[Count, Count] = (0, 0)


class BufferSizes(FrozenModel):
    """The bytes in each buffer of seat 0's largest rank. Spares allocate theirs in advance."""

    own: Count = 0
    copies: Count = 0


class StateProgress(FrozenModel):
    """What one agent has seen of the script's `State`."""

    first_step: Count | None = None  # the step that this round has restored or begun with
    snapshot: TimedStep | None = None  # the latest
    checkpoint: TimedStep | None = None  # the latest. Only rank 0's agent learns of each.
    kept: tuple[Count, ...] | None = None  # the checkpoints' steps, if this is rank 0's agent
    has_folder: bool = False  # for checkpoints
    save_seconds: float = 0.0  # the longest that a save has taken
    stall: str = ""  # a sentence, for as long as training goes on without snapshots
    buffer_sizes: BufferSizes = BufferSizes()

    @property
    def is_restored(self) -> bool:
        """True once a second snapshot shows that the first is on every rank, with its copies."""
        first, latest = self.first_step, self.snapshot
        return first is not None and latest is not None and latest.step != first


class HeldSnapshot(FrozenModel):
    """A snapshot of all ranks of one seat. The agent may have it as its own or as a copy."""

    seat: Count
    version: str
    step: Count
    round: Count = 0  # that took the snapshot
    update: Count = 0  # the version of the code that took the snapshot, if it was on trial


class SaveAnswer(FrozenModel):
    """An agent has done its part of a `SaveRequest`, or has given up."""

    number: Count
    error: str = ""


class HeldState(FrozenModel):
    """What an agent has of the script's `State`, as of the last time that its workers stopped."""

    snapshots: tuple[HeldSnapshot, ...] = ()
    progress: StateProgress = StateProgress()
    has_unfinished_save: bool = False  # The end of the round has cut a save short.


class SaveRequest(FrozenModel):
    """Orders the agents to save a snapshot while no workers run."""

    number: Count
    round: Count  # the round that would come next
    version: str
    step: Count
    host: str  # the agent that serves the TCPStore for the save
    store: Endpoint
    # The job is about to end, or waits for a node, or restarts too often for a save to finish.
    purpose: Literal["end", "wait", "overdue"]
    is_open: bool = True
    error: str = ""


class JobState(FrozenModel):
    """What has become of the script's `State`. See `core.saving` and `core.handover`."""

    snapshot: TimedStep | None = None
    checkpoint: TimedStep | None = None
    has_folder: bool = False
    save_seconds: float = 0.0
    request: SaveRequest | None = None  # the latest
    unfinished_saves: Count = 0  # rounds that have cut a save short, since one was completed
    failed_requests: Count = 0  # in a row
    released: Count = 0  # Agents that had asked to leave by this `Changes.serial` may do so.
    shares_nodes: bool = False  # Some node has several seats.
    before_requeue: Count = 0  # the step that was reached, until the job has restored again
    first_step: Count | None = None  # after the latest requeue, once that is known
    buffer_sizes: BufferSizes = BufferSizes()
    # Warnings.
    stall: str = ""
    loss: str = ""
    missed_save: str = ""


class SnapshotKey(FrozenModel):
    """Which job key guards the job's snapshots, and a node that has it."""

    key_id: str
    node: str
    address: str
