"""Answers the agent's questions about this worker's progress, from a thread that sleeps otherwise.

The agent sends one byte: `?` for the counters, `w` for where the worker is too, `!` for the stacks
too, `i` for the imports too. The answer is a line of JSON. A worker that holds the GIL cannot
answer, so `STACK_SIGNAL` makes `faulthandler` write its stacks to the same socket.

If the collectives cannot be read, as when torch has changed a private name, the answer says that
the probe is `blind`. Counters that stood still for that reason would look like a hang.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import json
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import contextmanager, suppress

from . import cuda_events, trainers, uncaught
from .collectives import C10D, Collectives
from .pending import LONG_WAIT
from .tracker import Tracker
from .worker_handle import RECORDER, handle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

VARIABLE = "TORCHRUN_RESILIENT_PROBE"
RECOVERY_VARIABLE = "TORCHRUN_RESILIENT_RECOVERY"
SNAPSHOT_SERVER_VARIABLE = "TORCHRUN_RESILIENT_HOLDER"
STACK_SIGNAL = 61  # a real-time signal that nothing well known uses
EXITING = b"exiting "  # begins the last line, which the probe sends unasked at exit

_MOST_FRAMES = 200
_WATCHDOG = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_WAITING_IN = (
    C10D,
    "elastic_agent.runtime.state.state",
    "elastic_agent.runtime.state.deferred",
    "elastic_agent.runtime.recovery.link",
)
# The variables that say how a worker reaches its peers, and from which GPU.
_TRANSPORT_PREFIXES = ("NCCL_", "GLOO_", "UCX_", "FI_", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK")

_unreported: dict[str, Any] = {}  # goes into the next answer


def note_transport(backend: object) -> None:
    """Call this when the script makes a process group, with the backend that it has asked for."""
    asked = "default" if backend in (None, "undefined") else str(backend).lower()
    if known := next((name for name in ("nccl", "gloo", "default") if name in asked), None):
        variables = {k: v for k, v in os.environ.items() if k.startswith(_TRANSPORT_PREFIXES)}
        _unreported["transport"] = {"backend": known, "variables": variables}


def install() -> None:
    """Start the probe. Its variables are removed, so that the worker's children start none."""
    handle.recovery = os.environ.pop(RECOVERY_VARIABLE, "")
    handle.snapshot_server = os.environ.pop(SNAPSHOT_SERVER_VARIABLE, "")
    collectives = Collectives()
    address, _, token = os.environ.pop(VARIABLE, "").partition(":")
    if not token:
        return
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{address}")
        connection.sendall(f"{token} {os.environ.get('RANK')}\n".encode())
    except OSError:
        connection.close()  # A wrapper has put this worker in another network namespace.
        return
    collectives.watch_new_groups()
    _Probe(connection, collectives).start()


class _Probe:
    def __init__(self, connection: socket.socket, collectives: Collectives) -> None:
        self._connection, self._collectives = connection, collectives
        self._main = _thread.get_ident()
        self._answering = _thread.allocate_lock()
        self._counters: object = None
        self._unchanged_since = 0.0
        self._own_imports = 0
        self._marker = cuda_events.Marker()
        self._timeouts: list[float] | None = None  # of the pending collectives, once read

    def start(self) -> None:
        # At exit `faulthandler` restores the previous action, and the default one kills the worker.
        signal.signal(STACK_SIGNAL, signal.SIG_IGN)
        faulthandler.register(STACK_SIGNAL, self._connection.fileno())
        os.register_at_fork(after_in_child=self._detach_in_child)
        atexit.register(self._stop_answering)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._serve, ())  # so that `threading` does not list it
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _detach_in_child(self) -> None:
        faulthandler.unregister(STACK_SIGNAL)
        atexit.unregister(self._stop_answering)
        with suppress(OSError):
            self._connection.close()

    def _stop_answering(self) -> None:
        """Stop answering at exit, since a thread inside torch's C++ then makes the process abort.

        The agent is told, so that it counts the exit, which can take seconds, as progress.
        """
        if self._answering.acquire(timeout=1):
            with suppress(OSError):
                line = b"\n" + EXITING + json.dumps(self._last_answer()).encode() + b"\n"
                self._connection.send(line, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        with suppress(OSError):
            while questions := self._connection.recv(4096):
                with self._answering:
                    try:
                        line = json.dumps(self._answer(questions))
                    except Exception as error:  # With no answer, this worker would look hung.
                        line = json.dumps({"beats": handle.beats, "blind": _describe(error)})
                    self._connection.sendall(f"\n{line}\n".encode(), socket.MSG_NOSIGNAL)

    def _answer(self, questions: bytes) -> dict[str, Any]:
        in_depth = b"!" in questions
        answer = _news()
        answer["reports_failures"] = _reports_failures()
        has_torch = _has_torch()
        with suppress(Exception):  # Reading the counters below hits and reports the same error.
            if has_torch and self._collectives.may_be_aborted_soon():
                in_depth = answer["may_be_last"] = True
        answer["modules"] = len(sys.modules) - self._own_imports  # Importing is progress.
        frames = sys._current_frames()
        answer["importing"] = _is_importing(frames.get(self._main))
        answer["waiting"] = _waits_for_peers(frames.get(self._main))
        may_block = _may_block_on_a_collective(frames.get(self._main))
        with suppress(Exception):  # A trainer that cannot be read says nothing about a hang.
            answer["trainer"] = trainers.position(frames.get(self._main))
        if in_depth:
            answer["stack"] = self._stacks(frames)
            self._own_imports = len(sys.modules) - answer["modules"]
        if b"w" in questions:
            in_depth, answer["frames"] = True, _script_frames(frames.get(self._main))
        del frames
        if b"i" in questions:
            with _noting_errors(answer, "imports_error"):
                answer["imports"] = sys.modules[RECORDER].recorder.recipe()
        if has_torch:
            self._add_collectives(answer, in_depth=in_depth)
        if has_torch and "frames" in answer and not answer.get("waits_on_gpu"):
            with suppress(Exception):  # A GPU with an error makes the script fail by itself.
                place = answer["frames"], answer["beats"], answer["statuses"]
                if self._marker.is_unreached(sys.modules["torch"], place):
                    answer["waits_on_gpu"] = answer["device_stuck"] = True
        if answer.get("pending") == "host" and not may_block:
            del answer["pending"]
            answer.pop("unfinished", None)
        return answer

    def _last_answer(self) -> dict[str, Any]:
        """Report the final counters, as a script may begin and fail between two polls."""
        answer = _news(is_exiting=True)
        if _has_torch():
            with _noting_errors(answer, "blind"):
                answer["counts"] = self._collectives.counts()
                recorded, _ = self._collectives.recorders.statuses()
                answer["statuses"] = [*recorded, (Tracker.issued_by_all, 0)]
        return answer

    def _add_collectives(self, answer: dict[str, Any], *, in_depth: bool) -> None:
        """Read each part separately, so that NCCL's failure is seen even if the counters fail."""
        collectives, is_pending = self._collectives, True
        with _noting_errors(answer, "blind"):
            answer["counts"] = collectives.counts()
            recorded, under_way = collectives.recorders.statuses()
            tracked, is_inside = collectives.tracked_status()
            answer["statuses"] = [*recorded, tracked]
            answer["pending"] = "device" if is_inside else under_way
            is_pending = any(enqueued > ended for enqueued, ended in answer["statuses"])
            self._add_timeout(answer, recorded, in_depth=in_depth)
        # A late rank is asked where it is again and again, and must not look busy with answering.
        if "stack" in answer or (in_depth and is_pending):
            with _noting_errors(answer, "blind"):
                cuda_events.use_scripts_gpu(sys.modules["torch"])
                answer.update(collectives.position())
        if in_depth:
            with _noting_errors(answer, "blind"):
                answer["sizes"] = collectives.sizes()
        # Read the failure last: if there is none, the position above was read before any abort.
        with _noting_errors(answer, "blind"):
            if _reports_failures():
                answer["failure"] = collectives.failure()
                answer["has_watchdog"] = not handle.enforces_timeouts

    def _add_timeout(
        self, answer: dict[str, Any], statuses: list[tuple[int, int]], *, in_depth: bool
    ) -> None:
        if statuses != self._counters:
            self._counters, self._unchanged_since, self._timeouts = statuses, time.monotonic(), None
        if all(enqueued <= completed for enqueued, completed in statuses):
            return
        # The counters also differ when two collectives have ended out of order. Only the flight
        # recorder's entries show whether one is really pending, and they take milliseconds to read.
        is_long = time.monotonic() - self._unchanged_since > LONG_WAIT
        if self._timeouts is None and (in_depth or is_long):
            cuda_events.use_scripts_gpu(sys.modules["torch"])
            self._timeouts = self._collectives.recorders.pending_timeouts()
        if self._timeouts:
            answer["waiting"] = True
            if handle.enforces_timeouts or os.environ.get(_WATCHDOG) != "0":
                answer["timeout"] = max(self._timeouts)

    def _stacks(self, frames: dict[int, FrameType]) -> str:
        """Format all stacks. The main thread comes last, where readers of tracebacks look first."""
        others = sorted(frames.keys() - {self._main, _thread.get_ident()})
        titles = {**dict.fromkeys(others, "Another thread"), self._main: "The main thread"}
        return "".join(
            f"{title} (most recent call last):\n{''.join(traceback.format_stack(frames[ident]))}"
            for ident, title in titles.items()
            if ident in frames
        )


def _news(*, is_exiting: bool = False) -> dict[str, Any]:
    news: dict[str, Any] = {"beats": handle.beats, "is_state_closed": handle.is_state_closed}
    news["transfer_beats"] = handle.transfer_beats
    if transport := _unreported.pop("transport", None):
        news["transport"] = transport
    with suppress(Exception):  # Formatting the exception runs the script's own code.
        news["uncaught"] = uncaught.traceback_text(is_exiting=is_exiting)
        news["is_os_error"] = bool(news["uncaught"]) and uncaught.is_os_error()
    return news


def _reports_failures() -> bool:
    """With 0 or 2, torch leaves it to the script to deal with a failure."""
    return handle.enforces_timeouts or os.environ.get(_WATCHDOG) not in ("0", "2")


@contextmanager
def _noting_errors(answer: dict[str, Any], key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        answer[key] = _describe(error)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:200]


def _has_torch() -> bool:
    return _is_imported("torch") and _is_imported(C10D)


def _is_imported(name: str) -> bool:
    """False while the module is still being imported, when it lacks some of its names."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _script_frames(frame: FrameType | None) -> list[str]:
    """List a stack from its innermost frame, in the same way after a cold and a warm start."""
    found: list[str] = []
    while frame and len(found) < _MOST_FRAMES:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if not module.startswith(("_resilient", "runpy")):
            found.append(f"{module}:{function}:{frame.f_lineno}")
        frame = None if (module, function) == ("__main__", "<module>") else frame.f_back
    return found


def _may_block_on_a_collective(frame: FrameType | None) -> bool:
    """Whether the main thread is in torch's code or in a function that calls `wait`.

    gloo's counters also differ after two collectives end out of order. This rules most of that out.
    """
    if frame is None:
        return False
    module = frame.f_globals.get("__name__", "")
    return module.startswith("torch.") or (
        module != "threading" and "wait" in frame.f_code.co_names
    )


def _waits_for_peers(frame: FrameType | None) -> bool:
    """Whether the stack is in a wait that no counter shows, such as `init_process_group`."""
    while frame and frame.f_globals.get("__name__") not in _WAITING_IN:
        frame = frame.f_back
    return frame is not None and _is_imported(frame.f_globals["__name__"])
