"""Why a round ends, and how its workers are stopped."""

from typing import Literal

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel, Signal
from rendezvous.util.text import signal_name

Cause = Literal["crash", "hang", "node_lost", "preempted", "hardware"]
Order = Literal["mark-dead", "drain", "restart", "stop"]  # an operator's
# A worker is "stopped" by SIGSTOP, "silent" as it holds the GIL, "outside" any collective,
# "waiting" in one, or has "ended".
State = Literal["stopped", "silent", "outside", "waiting", "ended"]


class Fault(FrozenModel):
    """One agent's report, or its disappearance."""

    kind: Cause
    agent: str = ""  # this, `node` and `seat` are unset if no seat in particular failed
    node: str = ""
    seat: Count = 0
    rank: Count | None = None
    exit_code: int | None = None
    signal: Signal | None = None
    error: str = ""  # one line
    detail: str = ""  # the traceback, or the end of the error output
    victim: bool = False  # it only saw a peer go
    timed_out: bool = False  # it is a victim that waited for a collective in vain
    user_code: bool = False  # the script is wrong, not the node
    mistake: bool = False  # and it is no OSError, which may pass by itself
    # This error is known to hit every node at once, or has been seen on most, or follows its seat.
    widespread: bool = False
    network: bool = False  # it is trouble with a connection, of which either end may be the bad one
    slow: bool = False  # nothing has failed: the round is stopped to replace a straggler
    suspended: bool = False  # nothing has failed: the scheduler has suspended the whole job
    other_outputs: bool = False  # nothing has failed: a repeated step has come out differently
    fatal: bool = False  # no restart can help, or the stock agent has given up
    advice: str = ""  # what to do about it, if that is known and is not to restart more often
    matches: tuple[str, ...] = ()  # the policy's patterns that its error output matched
    order: Order | None = None
    ordered_by: str | None = None  # as in `Exclusion`
    unnoticed: float = 0.0  # about how many seconds it had lasted when it was noticed

    def __str__(self) -> str:
        if self.order in ("restart", "stop"):
            what = f"an operator ordered a {self.order}"
        elif self.order:
            how = "marked dead" if self.order == "mark-dead" else "drained"
            who = self.ordered_by or "an operator"
            what = f"node {self.node} (seat {self.seat}) was {how} by {who}"
        elif self.suspended:
            return self.error or "the job was suspended"
        elif self.other_outputs:
            return self.error
        elif self.slow:
            what = f"rank {self.rank} on {self.node} was slow"
        elif self.kind == "node_lost":
            who = f"node {self.node} (seat {self.seat})" if self.node else f"seat {self.seat}"
            what = f"{who} was lost"
        elif self.kind == "hang":
            what = "the gang hung" if self.victim else f"rank {self.rank} on {self.node} hung"
        elif self.kind == "preempted":
            by = f" by {signal_name(self.signal)}" if self.signal else ""
            what = f"the agent on {self.node} (seat {self.seat}) was told to stop{by}"
        elif self.rank is None:
            what = f"seat {self.seat} on {self.node} failed"
        elif self.signal:
            what = f"rank {self.rank} on {self.node} exited with {signal_name(self.signal)}"
        elif self.exit_code is not None:
            what = f"rank {self.rank} on {self.node} exited with code {self.exit_code}"
        else:
            what = f"rank {self.rank} on {self.node} failed"
        if self.kind == "hardware":
            what += " after a hardware fault"
        return f"{what} ({self.error})" if self.error else what


class RankState(FrozenModel):
    """Where one rank was when its round seemed to hang."""

    rank: Count
    state: State
    counts: dict[str, int] = Field(default_factory=dict)  # collectives entered, by process group
    device_stuck: bool = False  # its GPU does not get to the collectives that it was given
    stack: str = ""
    saved: str | None = None  # the file, on its node, that has all its stacks


class Stop(FrozenModel):
    """How the workers of a round are to be stopped."""

    signal: Signal = 15
    planned: bool = False


class AllocationEnd(FrozenModel):
    """Why a job cannot go on with the nodes that its scheduler has given it."""

    reason: str
    requeue: bool = False  # it could go on with others
    is_signalled: bool = False  # the scheduler signals every process, and will soon kill it
    is_time_limit: bool = False
    grace: float | None = None  # the most that workers can be given
