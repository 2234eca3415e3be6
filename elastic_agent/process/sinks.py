"""Writes output to files and consoles, any of which may block, fill up or vanish."""

import asyncio
import concurrent.futures
import contextlib
import fcntl
import logging
import math
import os
import queue
import select
import stat
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from rendezvous.util.text import duration

log = logging.getLogger(__name__)

# An agent that must leave gives up on output that has not moved for this many seconds.
STALL_TIMEOUT = 5.0
# When the job ends, the agent waits this long for a stalled log file, and for ever for a console.
FILE_STALL_TIMEOUT = 60.0
# With `diverting_stalled_console`, output is diverted once a console has stalled for this long.
DIVERT_AFTER = 10.0

_FULL = 256 << 10
# A full sink blocks live workers, but still accepts the last output of exited ones. That would add
# up over many rounds, so output is dropped once this many bytes are queued.
_OVERFLOWING = 16 << 20
_GAP = b"\n[resilient] output is missing here, because its reader was more than 16 MiB behind.\n"
_LARGEST_PIPE = 1 << 20  # the default limit for unprivileged users
_POLL_INTERVAL = 0.01
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


@dataclass
class _Diversion:
    path: str | None = None
    has_begun: bool = False

    def begin(self) -> None:
        """Divert stdout and stderr together, or the quieter one would fill its pipe later."""
        if self.path and not self.has_begun:
            self.has_begun = True
            log.warning("nothing reads this agent's output. It goes to %s from now on.", self.path)


_diversion = _Diversion()  # There is one for the process, as there is one console.
_sinks: "weakref.WeakSet[Sink]" = weakref.WeakSet()


class Sink:
    """A descriptor, and a thread that writes to it. Only `join` and `drain` block.

    The event loop cannot do the writing: a write to a file may block although `poll` calls it
    ready, and making a console non-blocking would affect every process that shares it.
    """

    def __init__(self, fd: int, name: str, timeout: float = math.inf) -> None:
        """Take `fd` over. `drain` gives up once nothing has been written for `timeout` seconds."""
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self.name, self._timeout = name, timeout
        self._is_pipe = is_pipe(fd)
        self._queue: queue.SimpleQueue[bytes | concurrent.futures.Future[None] | None]
        self._queue = queue.SimpleQueue()
        self._accepted = 0  # bytes; changed only by `write`, which is not thread-safe
        self._done = 0  # bytes; only the thread changes it
        self._busy_since: float | None = None  # when the system call under way began
        self._enlarged_at = -math.inf
        self._has_warned = self._is_overflowing = False
        self._thread = threading.Thread(target=self._run, name=f"write {name}", daemon=True)
        self._thread.start()
        _sinks.add(self)

    @property
    def full(self) -> bool:
        """Whether writers should wait for `flushed` before they write more."""
        return self._accepted - self._done >= _FULL

    def write(self, data: bytes) -> None:
        if self._accepted - self._done < _OVERFLOWING:
            self._is_overflowing = False
        elif self._is_overflowing:
            return
        else:
            self._is_overflowing, data = True, _GAP
        if data:
            self._accepted += len(data)
            self._queue.put(data)

    async def flushed(self) -> None:
        """Wait, without a limit, until everything queued so far is written."""
        if self._accepted > self._done:
            reached: concurrent.futures.Future[None] = concurrent.futures.Future()
            self._queue.put(reached)
            await asyncio.wrap_future(reached)

    def close(self) -> None:
        """Close the descriptor once all is written."""
        self._queue.put(None)

    @property
    def closed(self) -> bool:
        return not self._thread.is_alive()

    def join(self) -> bool:
        """Block until the sink is closed or has stalled. Return whether everything is written."""
        self._enlarge_pipe()
        while not self.closed and (left := STALL_TIMEOUT - self._stalled_for()) > 0:
            self._thread.join(left)
        return self._accepted == self._done

    def drain(self) -> None:
        """Block until all is written. A signal handler that raises ends the wait."""
        self._enlarge_pipe()
        has_logged = False
        while self._accepted > self._done and self._stalled_for() < self._timeout:
            if self._stalled_for() > STALL_TIMEOUT and not has_logged:
                has_logged = True
                message = "the job has ended. Waiting %s for %s to take the rest of the output."
                is_bounded = math.isfinite(self._timeout)
                limit = f"up to {duration(self._timeout)}" if is_bounded else "with no limit"
                log.info(message, limit, self.name)
            time.sleep(_POLL_INTERVAL)

    def _stalled_for(self) -> float:
        since = self._busy_since
        return 0 if since is None else time.monotonic() - max(since, self._enlarged_at)

    def _enlarge_pipe(self) -> None:
        """Make room for queued output. What fits in the pipe is readable after the agent exits."""
        if self._is_pipe and self._accepted > self._done:
            with contextlib.suppress(OSError):
                if fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ) < _LARGEST_PIPE:
                    fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE)
                    self._enlarged_at = time.monotonic()

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, bytes):
                self._put(item)
                self._done += len(item)
                self._busy_since = None
            elif item.set_running_or_notify_cancel():
                item.set_result(None)
        try:
            self._busy_since = time.monotonic()
            os.close(self.fd)
        except OSError as error:  # NFS reports a full disk only at close.
            self._warn_once(error)

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if _diversion.has_begun and (path := _diversion.path) and is_pipe(self.fd):
                self._divert(path)
            try:
                self._busy_since = time.monotonic()
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(self.fd, select.POLLOUT)
                if not writable.poll(1000 * DIVERT_AFTER):
                    _diversion.begin()
            except OSError as error:
                self._warn_once(error)
                return

    def _divert(self, path: str) -> None:
        try:
            file = os.open(path, _APPEND, 0o666)
        except OSError as error:
            self._warn_once(error)
            file = os.open(os.devnull, os.O_WRONLY)
        os.dup2(file, self.fd, inheritable=False)
        os.close(file)

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                "cannot write to %s: %s. Workers keep running, but that output is lost until "
                "writing works again."
            )
            log.warning(message, self.name, error.strerror)


@contextlib.contextmanager
def diverting_stalled_console(path: str) -> Iterator[None]:
    """If a pipe on stdout or stderr stalls, append the output to `path`, so that no worker waits.

    The pipes are non-blocking meanwhile, so use this only if no other program writes to them.
    """
    pipes = [fd for fd in (1, 2) if is_pipe(fd) and os.get_blocking(fd)]
    _diversion.path = path
    for fd in pipes:
        os.set_blocking(fd, False)
    try:
        yield
    finally:
        for fd in pipes:
            os.set_blocking(fd, True)
        _diversion.path, _diversion.has_begun = None, False


def drain_all() -> None:
    """Block until the workers' output and the agent's log are written, however slow the reader."""
    for sink in list(_sinks):
        sink.drain()


def is_pipe(fd: int) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISFIFO(os.fstat(fd).st_mode)
    return False


def open_file(path: str) -> Sink:
    """Create or truncate a log file. This blocks."""
    return Sink(os.open(path, _APPEND | os.O_TRUNC, 0o666), path, FILE_STALL_TIMEOUT)


def open_stderr() -> Sink:
    return Sink(_copy(2, sys.__stderr__), "stderr")


def open_console() -> tuple[Sink, Sink]:
    """Open the agent's stdout and stderr. With `2>&1` they are one sink, so lines stay whole."""
    out, err = _copy(1, sys.__stdout__), _copy(2, sys.__stderr__)
    stdout = Sink(out, "stdout")
    if os.path.sameopenfile(out, err):
        os.close(err)
        return stdout, stdout
    return stdout, Sink(err, "stderr")


def _copy(fd: int, stream: object) -> int:
    # If `stream` is None, `fd` was closed at startup, and the number may now be another file's.
    return os.open(os.devnull, os.O_WRONLY) if stream is None else os.dup(fd)
