"""The agent's handle on a program that runs below a keeper. `keeper` describes the protocol."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from elastic_agent.process import SLOW_DEATH, inspection, open_files, orphans
from elastic_agent.process.channel import Channel
from elastic_agent.process.threads import in_thread
from rendezvous.core.timing import FENCE_MARGIN
from rendezvous.util.aio import Condition, forever, race, within

_KEEPER = Path(__file__).with_name("keeper.py")


@dataclass(frozen=True)
class Program:
    argv: Sequence[str]
    env: Mapping[str, str]  # the whole environment
    # Maps each of the program's descriptors to one of ours. Stdin is inherited unless it is given.
    fds: Mapping[int, int]
    cpus: Collection[int] = ()  # its CPU affinity; empty means unbound
    cwd: str = ""  # by default, the agent's


def own_command(module: str, *numbers: int) -> list[str]:
    """Return a command line that calls `main(*numbers)` of one of our modules.

    The child finds our package where the agent did, and never imports a file of the user's instead.
    """
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main(*{numbers})"
    return [sys.executable, "-c", code, *sys.path]


@dataclass(frozen=True)
class Exit:
    pid: int
    returncode: int | None  # as in `subprocess`; None if it outlived SIGKILL
    stopped: bool
    unrunnable: str = ""  # why it could not be started
    agent_frozen: bool = False

    @property
    def exit_code(self) -> int | None:
        return None if self.returncode is None or self.returncode < 0 else self.returncode

    @property
    def signal(self) -> int | None:
        return None if self.returncode is None or self.returncode >= 0 else -self.returncode


class KeptProcess:
    """A program and all its descendants. Always call `stop` once, even if the program has ended."""

    def __init__(
        self, program: Program, silence_limit: float = math.inf, forked: socket.socket | None = None
    ) -> None:
        """Start the program. The caller may close its descriptors as soon as this returns.

        The keeper kills the program if this event loop stalls for `silence_limit` seconds. `forked`
        is the channel to a keeper from the fork server. Without it, a new keeper is started.
        """
        mark = uuid.uuid4().hex
        encoded = _encode(program, mark)
        fds = sorted(set(program.fds.values()))
        with ExitStack() as on_failure:
            if forked:
                keeper, ours = None, on_failure.enter_context(forked)
                socket.send_fds(ours, [json.dumps(["descriptors", fds]).encode() + b"\n"], fds)
            else:
                ours, theirs = socket.socketpair()
                on_failure.enter_context(ours)
                with theirs:
                    keeper = _start_keeper(theirs, fds)
            on_failure.pop_all()
        self._channel = Channel(ours)
        self._channel.send(["start", encoded])
        self._pid = self._keeper_pid = 0
        self._keeper_stays = self._was_keeper_stopped = False
        self._unrunnable = ""
        self._exit: Exit | None = None
        self._stopping = self._killed = self._gone = self._agent_frozen = False
        self._changed = Condition()
        self._follower = asyncio.create_task(self._follow(keeper, mark, silence_limit))

    async def ended(self) -> Exit:
        """Wait for the program to exit. Once `stop` has returned, this returns at once."""
        await self._changed.until(lambda: self._exit)
        assert self._exit
        return self._exit

    async def gone(self) -> None:
        """Wait until the program and all its descendants have ended, or are released."""
        await self._changed.until(lambda: self._gone)

    async def killed(self) -> None:
        """Wait until the keeper has been told to kill everything."""
        await self._changed.until(lambda: self._killed)

    @property
    def keeper(self) -> int | None:
        """The keeper's process id, from the program's start until all its descendants are gone."""
        return self._keeper_pid if self._keeper_pid and not self._gone else None

    def pids(self) -> list[int]:
        """Return the process ids of the program and all its descendants. This blocks."""
        return inspection.pids_below(keeper) if (keeper := self.keeper) else []

    async def release(self) -> None:
        """Let the descendants of an exited program outlive `stop` and the agent."""
        self._channel.send(["release"])
        await within(SLOW_DEATH, self.gone())

    async def wait_for(self, other: Awaitable[None], seconds: float) -> None:
        """Wait for `other` for up to `seconds`, or until all processes are gone or being killed."""
        is_over = self._changed.until(lambda: self._gone or self._killed)
        await within(seconds, race(other, is_over))

    async def stop(
        self,
        number: int,
        grace: float,
        kill_timeout: float = SLOW_DEATH,
        until: Callable[[], Awaitable[None]] = forever,
    ) -> bool:
        """Send signal `number`, then SIGKILL after `grace` seconds, or earlier if `until` returns.

        Return whether all processes are gone. If this call is cancelled, they are all killed.
        """
        try:
            self._stopping = True
            self._channel.send(["stop", number])
            self._wake_keeper()
            await self.wait_for(until(), grace)
            self.kill()
            await within(kill_timeout, self.gone())
            return self._gone
        finally:
            self.abandon()
            self._follower.cancel()
            self._end(None, self._stopping)

    def kill(self) -> None:
        self._stopping = self._killed = True
        self._channel.send(["kill"])
        self._wake_keeper()
        self._changed.notify()

    def send(self, number: int) -> None:
        """Signal the program's process group, without that counting as a stop."""
        self._channel.send(["send", number])

    def abandon(self) -> None:
        """Make the keeper kill everything, without waiting. This needs no event loop."""
        self._stopping = self._killed = True
        self._channel.hang_up()

    def _wake_keeper(self) -> None:
        """Continue a keeper that a signal has stopped, or it could end no process."""
        with suppress(psutil.Error):
            keeper = psutil.Process(self.keeper) if self.keeper else None
            if keeper and keeper.status() == psutil.STATUS_STOPPED:
                self._was_keeper_stopped = True
                keeper.resume()

    async def _follow(
        self, keeper: subprocess.Popen[bytes] | None, mark: str, limit: float
    ) -> None:
        reaped = in_thread(keeper.wait) if keeper else asyncio.ensure_future(asyncio.sleep(0, 0))
        heartbeats = asyncio.create_task(self._send_heartbeats(limit))
        try:
            is_clean_exit = await self._listen()
            if not self._keeper_stays:  # A keeper stays for helpers and released processes.
                await reaped
            if not is_clean_exit:
                self._end(-signal.SIGKILL, self._stopping)
                await orphans.sweep(mark, {self._pid} - {0})
            self._gone = True
            self._changed.notify()
        finally:
            reaped.cancel()
            heartbeats.cancel()
            self._channel.close()

    async def _send_heartbeats(self, limit: float) -> None:
        while math.isfinite(limit):
            pause = min(FENCE_MARGIN, limit / 4)
            self._channel.send(["alive", limit + pause])
            await asyncio.sleep(pause)

    async def _listen(self) -> bool:
        """Handle the keeper's reports. Return True at "empty", False if the keeper died first."""
        while line := await self._channel.readline():
            match json.loads(line):
                case ["started", pid, keeper_pid]:
                    self._pid, self._keeper_pid = pid, keeper_pid
                case ["unrunnable", reason]:
                    self._unrunnable = reason
                case ["ended", returncode, stopped]:
                    self._end(returncode, stopped)
                case ["agent frozen"]:
                    # A stopped keeper has missed the heartbeats by its own fault.
                    self._agent_frozen = not self._was_keeper_stopped
                case ["empty", keeper_stays]:
                    self._keeper_stays = keeper_stays
                    return True
        return False

    def _end(self, returncode: int | None, stopped: bool) -> None:
        if self._exit is None:
            agent_frozen = self._agent_frozen and stopped
            self._exit = Exit(self._pid, returncode, stopped, self._unrunnable, agent_frozen)
            self._changed.notify()


def _start_keeper(channel: socket.socket, fds: Collection[int]) -> subprocess.Popen[bytes]:
    # The keeper inherits this mask, so no signal can kill it before it has set itself up.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", _KEEPER, str(channel.fileno()), str(os.getpid())],
            stdout=subprocess.DEVNULL,
            pass_fds=[channel.fileno(), *fds],
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _encode(program: Program, mark: str) -> dict[str, object]:
    def wire(text: str) -> str:
        return os.fsencode(text).decode("latin-1")

    return {
        "argv": [wire(word) for word in program.argv],
        "env": {wire(k): wire(v) for k, v in {**program.env, orphans.MARKER: mark}.items()},
        "fds": list(program.fds.items()),
        "cwd": wire(program.cwd),
        "cpus": list(program.cpus),
        "open_files": open_files.given(),
    }
