"""The interfaces through which the agent runs a round's workers.

`survivors` and `launcher` implement them with real processes, and the simulation with none.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rendezvous.core.resumes import ResumeRules
from rendezvous.core.step_rules import StepRules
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
    role_index: int  # the seat's index among the seats of its role
    role_size: int  # in seats
    master: Endpoint
    env: Mapping[str, str] = field(default_factory=dict)  # more variables for every worker
    silence_limit: float = math.inf  # the workers are killed if the agent is frozen for this long
    at_fault: int | None = None  # the rank that was blamed for the last round
    reached: int = 0  # the last step that the job is known to have committed
    why_cold: str = ""  # If this is set, no worker survives the last round, and none is forked.
    code_version: int = 0  # No worker survives into a round with another version.
    # Returns True while a traceback that the console has already shown is cut to its last line.
    shortens_repeats: Callable[[], bool] = field(default=bool, compare=False)
    # The remaining fields are for the snapshot server.
    run: str = ""
    address: str = ""  # at which the other nodes' snapshot servers reach this one
    failure_domain: str = ""
    shared_node: str = ""  # this node's name, if any node has several seats
    sources: tuple[Endpoint, ...] = ()  # the agents that had the seat's snapshots when it moved
    resume_rules: ResumeRules = field(default_factory=ResumeRules)
    step_rules: StepRules = field(default_factory=StepRules)


@dataclass(frozen=True)
class FailedCollective:
    """A collective that NCCL has given up on, in a worker that is still alive."""

    error: str
    timed_out: bool
    waited: float  # for about how long the worker had made no progress


@dataclass(frozen=True)
class UncaughtError:
    """An exception has ended the script, but a thread or an exit hook keeps the process alive."""

    waited: float  # seconds since the exception


@dataclass(frozen=True)
class WorkerExit:
    """How one worker ended. If the agent stopped it, the output is from before the signal."""

    rank: int
    local_rank: int
    pid: int = 0
    exit_code: int | None = None
    signal: int | None = None  # neither is set for a worker that outlived SIGKILL
    stopped: bool = False  # the agent had signalled it
    agent_frozen: bool = False  # the keeper killed the worker because the agent was frozen
    error_file: str | None = None  # where `@record` was told to write
    recorded: str = ""  # the traceback in that file
    stderr: str = ""  # the recent end of the worker's output
    stdout: str = ""
    # Set if the worker still runs, but a failed collective must end its round.
    collective: FailedCollective | None = None
    lingered: float = 0.0  # If the worker still runs: the seconds since its script raised.
    raised_os_error: bool = False  # according to the worker's probe
    committed: int | None = None  # the worker's last step, if it has restored a `State`
    unsaved: str = ""  # If the worker exited 0: why the last save of its state failed.

    @property
    def finished(self) -> bool:
        """Whether the worker did all its work. Exiting 0 after a stop signal does not count."""
        return self.exit_code == 0 and not (self.stopped or self.unsaved)


class Workers(Protocol):
    """One agent's workers of one round, with all their descendants."""

    @property
    def reached(self) -> int:
        """The last step that a worker has committed to its `State`."""

    @property
    def keepers(self) -> Mapping[int, int]:
        """The process id of the keeper of each worker that has not exited, by rank."""

    async def park(self, seconds: float) -> None:
        """Make recoverable workers unwind and wait for the next round. `stop` then spares them.

        They get at most `seconds`. The wait is bounded even if `seconds` is infinite.
        """

    async def wait_for_leftovers(self, seconds: float) -> None:
        """Let the processes that finished workers have left behind outlive `stop`.

        A process that holds a GPU is the exception: it has `seconds` to end by itself.
        """

    async def stop(self, signal: int, grace: float, save_grace: float = 0) -> bool:
        """Send `signal`, and SIGKILL after `grace` seconds. Return whether every process is gone.

        Both signals wait for a worker that is writing a checkpoint, up to `save_grace` in all. Call
        this once in every round, even if the workers have ended by themselves. It returns after
        every `WorkerExit` has been reported, and in bounded time if `grace` is finite.
        """

    def error_output(self, rank: int) -> str:
        """The end of what a worker has written to stderr in this round."""

    def give_up(self, rank: int, why: FailedCollective | UncaughtError) -> None:
        """Report a `WorkerExit` for a worker that still runs. Another follows when it exits."""

    def kill(self) -> None:
        """Kill the workers at once, cutting any grace period short."""

    async def save(self, rank: int, name: str, text: str) -> str | None:
        """Write a file among a worker's logs. Return its path, or None if that fails or stalls."""

    def suspend(self) -> None: ...

    def resume(self) -> None: ...


class Launcher(Protocol):
    async def start(self, assignment: Assignment, on_exit: Callable[[WorkerExit], None]) -> Workers:
        """Start the workers. `on_exit` is called on the event loop once for each, when it ends.

        A worker that cannot be started ends at once, with a shell's exit code and the reason.
        """

    async def stop_parked(self, unless_in: Assignment | None = None) -> bool:
        """Stop the workers that wait for the next round, and return whether they are gone.

        Call this before each `start` with the new assignment. Workers that can continue in it stay.
        """


class Snapshots(Protocol):
    """The snapshots of the script's `State` in this agent's memory, which outlive the workers."""

    @property
    def keeper(self) -> int | None:
        """The process id of the snapshot server's keeper, if the server runs."""

    def held(self) -> HeldState | None:
        """Describe the snapshots, or return None if there was no `State`. Call between rounds."""

    def progress(self, collectives: int) -> StateProgress | None:
        """Call this regularly in a round, with the number of collectives that it has made."""

    async def save_before_stop(self, timeout: float, *, is_unordered: bool) -> None:
        """Make the workers take a last snapshot, and save it.

        Gives up after `timeout` seconds without progress. `is_unordered` means that the arbiter has
        not ordered this stop, so this agent must ask the other seats to take part.
        """

    async def save(
        self, request: SaveRequest, timeout: float, *, is_host: bool, on_done: Callable[[str], None]
    ) -> None:
        """Write this agent's parts of a checkpoint, then serve the other agents until cancelled.

        `on_done` gets an error or "", at the latest after `timeout` seconds without progress.
        """
