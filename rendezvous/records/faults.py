"""Why a round ends, and how its workers are stopped."""

from typing import Any, Literal, get_args

from pydantic import Field, model_validator

from rendezvous.records.base import Count, FrozenModel, Signal
from rendezvous.records.pauses import Evidence
from rendezvous.util.text import signal_name

Cause = Literal["crash", "hang", "node_lost", "preempted", "hardware"]
Order = Literal["mark-dead", "drain", "restart", "rollback", "stop"]  # an operator's
# Why a round is stopped although no worker has failed. Users' policies and programs see "mark-dead"
# as the cause "node_lost", and unless noted all others as "preempted".
StopReason = Literal[
    Order,
    "signal",  # an agent was told to stop
    "straggler",  # a slow rank's seat is to move
    "suspended",  # the scheduler has suspended the whole job, or is ending its allocation
    "requeued",
    "other_outputs",  # a repeated step has come out differently
    "bad_step",  # the workers' checks have found a wrong result; the cause is "crash" or "hardware"
]
# A worker is "stopped" by SIGSTOP, "silent" as it holds the GIL, "outside" any collective,
# "waiting" in one, or has "ended".
State = Literal["stopped", "silent", "outside", "waiting", "ended"]

_REQUEUED = "the job was requeued"


class Fault(FrozenModel):
    """Something that ends a round: a worker's failure, a lost agent or a planned stop."""

    kind: Cause
    stop_reason: StopReason | None = None
    agent: str = ""  # `agent`, `node` and `seat` are unset if no seat in particular failed
    node: str = ""
    seat: Count = 0
    rank: Count | None = None
    exit_code: int | None = None
    signal: Signal | None = None
    error: str = ""  # one line
    detail: str = ""  # the traceback, error message or stack, if there is one
    victim: bool = False  # the worker only saw a peer go
    timed_out: bool = False  # the worker is a victim whose collective timed out
    early: Evidence | None = None  # on which a hang was ended before any timeout
    user_code: bool = False  # the script is wrong, not the node
    mistake: bool = False  # `user_code`, and not an OSError, which may pass by itself
    # The error is known to hit all nodes at once, was seen on most, or has followed its seat.
    widespread: bool = False
    network: bool = False  # a connection has failed, and either end may be at fault
    fatal: bool = False  # no restart can help, or the stock agent has given up
    # The worker's last commit, if the script has a `State` and has raised no I/O error after it.
    after_step: Count | None = None
    advice: str = ""  # the fix, if one is known other than more restarts
    matches: tuple[str, ...] = ()  # the policy's patterns that the error output matched
    ordered_by: str | None = None  # as in `Exclusion`
    unnoticed: float = 0.0  # about how many seconds the fault had lasted when it was noticed

    @model_validator(mode="before")
    @classmethod
    def _migrate_flags(cls, data: Any) -> Any:
        """Releases up to 0.7 stored an `order` and three flags in place of `stop_reason`."""
        if not isinstance(data, dict) or "stop_reason" in data:
            return data
        reason = data.get("order")
        if data.get("suspended"):
            reason = "requeued" if data.get("error") == _REQUEUED else "suspended"
        elif data.get("slow"):
            reason = "straggler"
        elif data.get("other_outputs"):
            reason = "other_outputs"
        elif not reason and data.get("kind") == "preempted":
            reason = "signal"
        return data | {"stop_reason": reason}

    @property
    def order(self) -> StopReason | None:
        """The stop reason, if it is an `Order`."""
        return self.stop_reason if self.stop_reason in get_args(Order) else None

    def __str__(self) -> str:
        node = f"node {self.node} (seat {self.seat})" if self.node else f"seat {self.seat}"
        match self.stop_reason:
            case "requeued":
                return _REQUEUED
            case "suspended" | "other_outputs" | "bad_step":
                return self.error or "the job was suspended"
            case "restart" | "rollback" | "stop":
                what = f"an operator ordered a {self.stop_reason}"
            case "mark-dead" | "drain":
                how = "drained" if self.stop_reason == "drain" else "marked dead"
                what = f"{node} was {how} by {self.ordered_by or 'an operator'}"
            case "straggler":
                what = f"rank {self.rank} on {self.node} was slow"
            case "signal":
                by = f" by {signal_name(self.signal)}" if self.signal else ""
                what = f"the agent on {self.node} (seat {self.seat}) was told to stop{by}"
            case None:
                what = f"{node} was lost" if self.kind == "node_lost" else self._failure()
        if self.kind == "hardware":
            what += " after a hardware fault"
        return f"{what} ({self.error})" if self.error else what

    def _failure(self) -> str:
        worker = f"rank {self.rank} on {self.node}"
        if self.kind == "hang":
            return "the gang hung" if self.victim else f"{worker} hung"
        if self.rank is None:
            return f"seat {self.seat} on {self.node} failed"
        if self.signal:
            return f"{worker} exited with {signal_name(self.signal)}"
        if self.exit_code is not None:
            return f"{worker} exited with code {self.exit_code}"
        return f"{worker} failed"


def stop_for(reason: StopReason, **fields: Any) -> Fault:
    """Return the cause of a round that is stopped for `reason`."""
    kind: Cause = "node_lost" if reason == "mark-dead" else "preempted"
    return Fault(kind=kind, stop_reason=reason, **fields)


class RankState(FrozenModel):
    """Where one rank was when its round seemed to hang."""

    rank: Count
    state: State
    counts: dict[str, int] = Field(default_factory=dict)  # collectives entered, by process group
    device_stuck: bool = False  # the GPU does not reach the collectives that it was given
    stack: str = ""
    saved: str | None = None  # the file on the rank's node that has all its stacks


class Stop(FrozenModel):
    """How the workers of a round are to be stopped."""

    signal: Signal = 15
    planned: bool = False


class AllocationEnd(FrozenModel):
    """Why a job cannot go on with the nodes that its scheduler has given it."""

    reason: str
    requeue: bool = False  # the job could go on with other nodes
    is_signalled: bool = False  # the scheduler signals every process, and will soon kill them
    is_time_limit: bool = False
    grace: float | None = None  # the most seconds that workers can be given to stop
