"""Where output ends up: files and consoles, any of which may block, fill up or vanish."""

import asyncio
import concurrent.futures
import logging
import os
import queue
import select
import sys
import threading

log = logging.getLogger(__name__)

_FULL = 256 << 10
# A full sink holds back live workers, but not the last output of those that have ended. That would
# add up over many rounds, so beyond this many bytes it is dropped.
_OVERFLOWING = 16 << 20


class Sink:
    """A descriptor, and a thread that writes to it. No method but `join` blocks.

    The event loop cannot do the writing: a write to a file may block although `poll` calls it
    ready, and making a console non-blocking would do so for every process that shares it.
    """

    def __init__(self, fd: int, name: str) -> None:
        """Take `fd` over."""
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self._name = name
        self._queue: queue.SimpleQueue[bytes | concurrent.futures.Future[None] | None]
        self._queue = queue.SimpleQueue()
        self._accepted = 0  # bytes; only the event loop changes it
        self._done = 0  # bytes; only the thread changes it
        self._has_warned = False
        self._thread = threading.Thread(target=self._run, name=f"write {name}", daemon=True)
        self._thread.start()

    @property
    def full(self) -> bool:
        """Whether writers should wait until it is `flushed`."""
        return self._accepted - self._done >= _FULL

    def write(self, data: bytes) -> None:
        if data and self._accepted - self._done < _OVERFLOWING:
            self._accepted += len(data)
            self._queue.put(data)

    async def flushed(self) -> None:
        """Wait, without a limit, for all that was written so far."""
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

    def join(self, stall_timeout: float) -> None:
        """Block until it is closed, or has made no progress for `stall_timeout` seconds."""
        done = -1
        while not self.closed and self._done > done:
            done = self._done
            self._thread.join(stall_timeout)

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, bytes):
                self._put(item)
                self._done += len(item)
            elif item.set_running_or_notify_cancel():
                item.set_result(None)
        try:
            os.close(self.fd)
        except OSError as error:  # this is when NFS tells of a full disk
            self._warn_once(error)

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(self.fd, select.POLLOUT)
                writable.poll()
            except OSError as error:
                self._warn_once(error)
                return

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "cannot write to %s: %s. Workers go on; that output is lost while this lasts.",
                self._name,
                error.strerror,
            )


def open_file(path: str) -> Sink:
    """This blocks."""
    return Sink(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666), path)


def open_console() -> tuple[Sink, Sink]:
    """The agent's stdout and stderr. After `2>&1` they are one sink, so that lines stay whole."""

    def copy(fd: int, closed_at_start: bool) -> int:
        # If it was closed, its number now belongs to something else.
        return os.open(os.devnull, os.O_WRONLY) if closed_at_start else os.dup(fd)

    out, err = copy(1, sys.__stdout__ is None), copy(2, sys.__stderr__ is None)
    stdout = Sink(out, "stdout")
    if os.path.sameopenfile(out, err):
        os.close(err)
        return stdout, stdout
    return stdout, Sink(err, "stderr")
