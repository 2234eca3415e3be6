"""A recoverable worker's connection to its agent (`workers.survivors`), which orders aborts."""

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from elastic_agent.runtime.local_channel import LocalChannel
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.recovery.groups import Groups

INTERRUPT_SIGNAL = 60  # a real-time signal that nothing well known uses
# A function that does not notice the abort by itself is interrupted this often.
INTERRUPT_EVERY = 0.25

# An exception at an arbitrary point in these modules, or their submodules, could leave a lock held
# or work half done.
_NOT_INTERRUPTED = (
    "importlib._bootstrap",
    "importlib._bootstrap_external",
    "elastic_agent.runtime.state.state",
    "logging",
)
_PER_ROUND = ("MASTER_", "TORCHELASTIC_")  # A survivor keeps its other variables as they are.
_RECOVERABLE = "elastic_agent.runtime.recoverable"


class Interrupted(BaseException):
    """Unwinds a `recoverable` function after a fault, so that the function can be called again.

    This is part of a normal recovery, and needs no fix. `except Exception` does not catch it, and
    `finally` blocks run as usual. If the function catches it and keeps running, the agent kills the
    worker after 10 seconds and starts a new one.
    """


class Link:
    def __init__(self, address: str, groups: Groups) -> None:
        self._channel = LocalChannel.connect(address, int(os.environ["RANK"]))
        if (welcome := self._channel.receive()) is None:
            self._channel.close()
            raise ConnectionError("the agent has hung up")
        self.given: list[str] = welcome["given"]  # NCCL's variables that the user has set
        self.on_abort: Callable[[], None] = lambda: None
        self._groups = groups
        self._aborted, self._unwound = threading.Event(), threading.Event()
        self._is_inside = False
        self._aborter: threading.Thread | None = None
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="resilient-link", daemon=True)
        self._listener.start()

    @property
    def is_aborted(self) -> bool:
        """Turns true before any abort begins, so results are valid for as long as it is false."""
        return self._aborted.is_set()

    def check(self) -> None:
        if self.is_aborted:
            raise Interrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            signal.signal(INTERRUPT_SIGNAL, self._interrupt)
            self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False

    def survives(self, traceback: str) -> bool:
        """Ask whether the agent blames the error on a lost peer. If it does, wait for the abort."""
        if self.is_aborted:
            return True
        self._say("error", text=traceback[-32768:])
        return bool(self._replies.get()["order"] == "abort")

    def has_unwound(self) -> None:
        """Call this once the aborted function has returned. It stops the repeated aborts."""
        self._unwound.set()
        if self._aborter:
            self._aborter.join()
        self.on_abort = lambda: None  # The old callback would keep its round's objects alive.

    def park(self) -> None:
        """Wait for the next round, and adopt its environment variables."""
        self._say("parked")
        while (order := self._replies.get())["order"] != "enter":
            if order["order"] == "gone":
                raise SystemExit(1)
        ours = {name: value for name, value in order["env"].items() if name.startswith(_PER_ROUND)}
        worker_handle().enter_round(ours, order["snapshot_server"])

    def close(self) -> None:
        self._channel.shut_down()
        self._listener.join()
        self._channel.close()

    def _say(self, word: str, **details: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.send({"say": word, **details})

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while order := self._channel.receive():
                if order["order"] == "abort":
                    self._begin_abort()
                elif order["order"] == "enter":
                    self._aborted.clear()
                    self._unwound.clear()
                elif order["order"] == "locate":
                    self._say("located", text=_where_the_main_thread_is())
                self._replies.put(order)
        self._replies.put({"order": "gone"})

    def _begin_abort(self) -> None:
        # Abort in a separate thread, because an abort may never return.
        self._aborter = threading.Thread(target=self._abort, name="resilient-abort", daemon=True)
        self._aborter.start()
        self._aborted.wait()
        self._say("aborting")

    def _abort(self) -> None:
        self._aborted.set()
        self.on_abort()
        self._groups.abort()
        while not self._unwound.wait(INTERRUPT_EVERY):
            self._groups.abort()  # The function may have made another group since.
            if self._is_inside:
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._is_inside and self.is_aborted and may_interrupt(frame):
            raise Interrupted


def may_interrupt(frame: FrameType | None) -> bool:
    """Frames outside the recoverable function do not count, as the exception never reaches them."""
    while frame and (module := frame.f_globals.get("__name__")) != _RECOVERABLE:
        if any(f"{module}.".startswith(f"{name}.") for name in _NOT_INTERRUPTED):
            return False
        frame = frame.f_back
    return True


def _where_the_main_thread_is() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"


def connect(groups: Groups) -> Link | None:
    """Return None if this worker was not started by our agent."""
    if address := worker_handle().recovery:
        with contextlib.suppress(OSError):
            return Link(address, groups)
    return None
