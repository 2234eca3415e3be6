"""A round's workers. This file has the interfaces, which are all that the agent knows of them.

`survivors`, on top of `launcher`, implements them with real processes. The simulation implements
them with none.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rendezvous.core.resumes import ResumeRules
from rendezvous.records.base import Endpoint
from rendezvous.records.state import HeldState, SaveRequest, StateProgress


@dataclass(frozen=True)
class Assignment:
    """An agent's place in one round."""

    job_id: str
    restarts: int
    max_restarts: int
    seat: int
    size: int  # in seats
    role_index: int  # its place among the seats of its role
    role_size: int  # in seats
    master: Endpoint
    env: Mapping[str, str] = field(default_factory=dict)  # more variables for every worker
    silence_limit: float = math.inf  # the workers are killed if the agent is frozen for this long
    at_fault: int | None = None  # the rank that was blamed for the last round
    reached: int = 0  # the last step that the job is known to have committed
    why_cold: str = ""  # If this is set, no worker survives the last round, and none is forked.
    code_version: int = 0  # No worker survives a change of it.
    # Whether a traceback that the console has already shown is now cut to its last line.
    shortens_repeats: Callable[[], bool] = field(default=bool, compare=False)
    # For the holder of the seat's snapshots.
    run: str = ""
    address: str = ""  # at which the other nodes reach this one
    shared_node: str = ""  # this node's name, if any node has several seats
    sources: tuple[Endpoint, ...] = ()  # the agents that had the seat's snapshots when it moved
    resume_rules: ResumeRules = field(default_factory=ResumeRules)


@dataclass(frozen=True)
class FailedCollective:
    """A collective that NCCL has given up on, in a worker that is still alive."""

    error: str
    timed_out: bool
    waited: float  # for about how long the worker had made no progress


@dataclass(frozen=True)
class UncaughtError:
    """It has ended a worker's script, but a thread or an exit hook keeps the process alive."""

    waited: float  # seconds ago


@dataclass(frozen=True)
class WorkerExit:
    """How one worker ended. If the agent stopped it, the texts are as they were before that."""

    rank: int
    local_rank: int
    pid: int = 0
    exit_code: int | None = None
    signal: int | None = None  # neither is set for a worker that outlived SIGKILL
    stopped: bool = False  # the agent had signalled it
    agent_frozen: bool = False  # it was killed because the agent was frozen
    error_file: str | None = None  # where `@record` was told to write
    recorded: str = ""  # the traceback that it wrote there
    stderr: str = ""  # the end of its output: bounded, and recent
    stdout: str = ""
    # Set if the worker still runs, but a failed collective must end its round.
    collective: FailedCollective | None = None
    lingered: float = 0.0  # It still runs, and its script has raised this many seconds ago.
    raised_os_error: bool = False  # as far as its probe has said
    unsaved: str = ""  # It exited 0, and this is why its state's last save has failed.

    @property
    def finished(self) -> bool:
        """Whether it did all its work. Exiting 0 when told to stop is not that."""
        return self.exit_code == 0 and not (self.stopped or self.unsaved)


class Workers(Protocol):
    """One agent's workers of one round, with all their descendants."""

    @property
    def reached(self) -> int:
        """The last step that a worker has committed to its `State`."""

    async def park(self, seconds: float) -> None:
        """Have recoverable workers unwind and wait for the next round, which `stop` lets them do.

        They get `seconds` for that at most. The time is bounded even if that is infinite.
        """

    async def wait_for_leftovers(self, seconds: float) -> None:
        """Exempt from `stop` what finished workers have left running, unless it holds a GPU.

        A process that holds one has `seconds` to end by itself.
        """

    async def stop(self, signal: int, grace: float, save_grace: float = 0) -> bool:
        """Send `signal`, and SIGKILL after `grace` seconds. Return whether every process is gone.

        Both wait for a worker that is writing a checkpoint, for `save_grace` seconds in all.

        Call it once in every round, also when the workers have ended by themselves. It returns
        after every `WorkerExit` has been passed on, and in bounded time if `grace` is finite.
        """

    def error_output(self, rank: int) -> str:
        """The end of what a worker has written to stderr in this round."""

    def give_up(self, rank: int, why: FailedCollective | UncaughtError) -> None:
        """Pass on a `WorkerExit` for a worker that still runs. Another follows when it exits."""

    def kill(self) -> None:
        """Cut a grace period short."""

    async def save(self, rank: int, name: str, text: str) -> str | None:
        """Put a file among a worker's logs. Return its path, if that could be done soon."""

    def suspend(self) -> None: ...

    def resume(self) -> None: ...


class Launcher(Protocol):
    async def start(self, assignment: Assignment, on_exit: Callable[[WorkerExit], None]) -> Workers:
        """Start the workers. `on_exit` is called on the event loop, once for each, as it ends.

        A worker that cannot be started ends at once, with a shell's exit code and the reason.
        """

    async def stop_parked(self, unless_in: Assignment | None = None) -> bool:
        """Stop the workers that wait for the next round, and return whether they are gone.

        Before each `start`, call it with that assignment: the workers that can go on in it stay.
        """


class Snapshots(Protocol):
    """The snapshots of the script's `State` in this agent's memory, which outlive the workers."""

    def held(self) -> HeldState | None:
        """None until a worker has had a `State`. Call this while no workers run."""

    def progress(self, collectives: int) -> StateProgress | None:
        """Call this regularly in a round, with the number of collectives that it has made."""

    async def save_before_stop(self, timeout: float, *, is_unordered: bool) -> None:
        """Have the workers take a last snapshot, and have that saved.

        Gives up after `timeout` seconds without progress. `is_unordered` means that the arbiter
        has not stopped the round, so that the other seats must be asked to take part.
        """

    async def save(
        self, request: SaveRequest, timeout: float, *, is_host: bool, on_done: Callable[[str], None]
    ) -> None:
        """Write this agent's parts of a checkpoint, and then serve the others until cancelled.

        `on_done` gets an error or "", at the latest after `timeout` seconds without progress.
        """
