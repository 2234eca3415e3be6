"""What the probes say about the workers. `probes` implements this with sockets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from rendezvous.records.base import FrozenModel
from rendezvous.records.faults import State
from rendezvous.records.nodes import Backend

Failure = Literal["timeout", "error"]


class Transport(FrozenModel):
    """How a worker has set out to reach its peers. It never leaves this node."""

    backend: Backend
    variables: dict[str, str]


@dataclass(frozen=True)
class Reading:
    """What one worker's probe says."""

    rank: int
    progress: object  # it changes whenever the worker gets on
    has_joined: bool  # it has been seen in torch.distributed, or to call heartbeat()
    state: State
    # The collectives that it has entered, by group. Once inspected, those that its GPU has.
    counts: Mapping[str, int] = field(default_factory=dict)
    ended: int = 0  # the collectives that have ended, of which a CPU may be far ahead
    beats: int = 0  # its calls of `heartbeat` and `commit`
    is_starting: bool = False  # it imports, or has imported torch and not joined yet
    is_held_up: bool = False  # at this moment it is waiting for its peers in a collective
    timeout: float | None = None  # of the collective that it has long been waiting in
    failure: Failure | None = None  # NCCL has given a collective up
    has_watchdog: bool = True  # NCCL's watchdog would end the process after that, in a minute or so
    device_stuck: bool = False  # its GPU does not get to the collectives that it was given
    stack: str = ""
    blind: str | None = None  # why the probe cannot tell whether the worker makes progress
    # The step of a framework's trainer that it is in, and whether that has resumed.
    trainer: tuple[int, bool] | None = None
    lingers: bool = False  # its script has raised, and a thread or an exit hook keeps it alive

    @property
    def collectives(self) -> int:
        """A number that rises when a collective is enqueued, and when one ends."""
        return sum(self.counts.values()) + self.ended


@dataclass(frozen=True)
class Uncaught:
    """The exception that has ended a worker's script."""

    traceback: str
    is_os_error: bool


class Probes(Protocol):
    def begin_round(self) -> dict[str, str]:
        """Return the variables that workers need."""

    async def read(self) -> list[Reading]: ...

    async def inspect(self) -> list[Reading]:
        """Read them with their stacks. This takes under a second."""

    def uncaught(self, rank: int) -> Uncaught | None:
        """In this round."""

    def has_trained(self) -> bool | None:
        """Whether a worker has come to a collective, a commit or a heartbeat in this round.

        None if no probe can tell.
        """

    def transports(self) -> Mapping[int, Transport]:
        """The last that each local rank has had, in any round."""
