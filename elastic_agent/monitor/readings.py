"""What the probes report about the workers, and the interface that `probes` implements."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from elastic_agent.monitor.usage import UsageMeter
from rendezvous.records.base import FrozenModel
from rendezvous.records.faults import State
from rendezvous.records.nodes import Backend

Failure = Literal["timeout", "error"]


class Transport(FrozenModel):
    """The backend and variables with which a worker reaches its peers. Never sent off this node."""

    backend: Backend
    variables: dict[str, str]


@dataclass(frozen=True)
class Reading:
    """One report from a worker's probe."""

    rank: int
    progress: object  # changes whenever the worker makes progress
    has_joined: bool  # the worker has used torch.distributed or called heartbeat()
    state: State
    # Collectives entered, by group. After `inspect`, these are the ones that the GPU has entered.
    counts: Mapping[str, int] = field(default_factory=dict)
    ended: int = 0  # collectives completed; the CPU may have enqueued many more
    beats: int = 0  # calls of `heartbeat` and `commit`
    is_starting: bool = False  # the worker is importing, or has imported torch and not yet joined
    is_held_up: bool = False  # the worker is waiting for its peers in a collective right now
    timeout: float | None = None  # of the collective, if the worker has long been waiting in one
    failure: Failure | None = None  # NCCL has aborted a collective
    may_hide_failure: bool = False  # the probe would report a failure, but does not answer
    has_watchdog: bool = True  # NCCL's watchdog ends the process about a minute after a failure
    device_stuck: bool = False  # the GPU does not reach the collectives that were enqueued
    stack: str = ""
    blind: str | None = None  # why the probe cannot tell whether the worker makes progress
    # The current step of a framework's trainer, and whether that trainer has resumed.
    trainer: tuple[int, bool] | None = None
    lingers: bool = False  # the script has raised, but a thread or exit hook keeps it alive
    pid: int = 0
    is_state_closed: bool = False  # the script has finished with its `State`
    is_computing: bool = False  # the main thread was running at the last `read`
    # The remaining fields are set only by `locate`.
    place: str = ""  # a digest of the main thread's stack
    is_in_debugger: bool = False
    unfinished: Mapping[str, int] = field(default_factory=dict)  # the oldest collective, by group
    group_sizes: Mapping[str, int] = field(default_factory=dict)
    waits_on_gpu: bool = False  # the GPU has a collective or a transfer to finish, or is stuck

    @property
    def collectives(self) -> int:
        """A number that rises when a collective is enqueued, and when one ends."""
        return sum(self.counts.values()) + self.ended


def by_rank(readings: Iterable[Reading]) -> list[Reading]:
    """Return one reading for each rank, in order. A wrapper script may run several Pythons."""
    best_last = sorted(readings, key=lambda r: (r.state != "ended", r.has_joined))
    return [reading for _, reading in sorted({r.rank: r for r in best_last}.items())]


@dataclass(frozen=True)
class Uncaught:
    """The exception that has ended a worker's script."""

    traceback: str
    is_os_error: bool


class Probes(Protocol):
    @property
    def meter(self) -> UsageMeter:
        """Measures from outside what the workers' processes use."""

    def begin_round(self) -> dict[str, str]:
        """Return the environment variables that the new round's workers need."""

    async def read(self) -> list[Reading]: ...

    async def locate(self) -> list[Reading]:
        """Like `read`, but with each worker's exact position. This takes a worker milliseconds."""

    async def inspect(self) -> list[Reading]:
        """Like `read`, but with the workers' stacks. Takes under a second."""

    def uncaught(self, rank: int) -> Uncaught | None:
        """Return the exception that ended this rank's script in this round, if any."""

    def has_trained(self) -> bool | None:
        """Whether a worker has reached a collective, a commit or a heartbeat in this round.

        None if no probe can tell.
        """

    def transports(self) -> Mapping[int, Transport]:
        """Return the latest transport of each local rank, from any round."""
