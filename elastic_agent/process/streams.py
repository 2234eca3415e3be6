"""Reads a process's stdout or stderr, forwards it to sinks, and remembers its tail."""

import asyncio
import fcntl
import os
import subprocess
import sys
import termios
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from elastic_agent.process.sinks import Sink
from elastic_agent.process.threads import in_thread
from rendezvous.util.text import printable, shortened

TAIL_BYTES = 64 << 10
TAIL_SECONDS = 300

_RELAY = Path(__file__).with_name("relay.py")
_CHUNK = 64 << 10
_LONGEST_QUOTE = 200
_PARTIAL_LINE_WAIT = 0.02  # seconds to wait for the rest of a line
_TERMINAL_CAPACITY = 256 << 10  # more than a pseudo-terminal holds


class Tail:
    """The recent end of a stream. Old output is dropped, as it cannot explain a new failure."""

    def __init__(self) -> None:
        self._seconds: deque[tuple[int, bytearray]] = deque(maxlen=TAIL_SECONDS + 1)

    def add(self, data: bytes, now: float) -> None:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._trim()
            self._seconds.append((int(now), bytearray()))
        latest = self._seconds[-1][1]
        latest += data
        del latest[:-TAIL_BYTES]

    def text(self, now: float, max_age: float = TAIL_SECONDS) -> str:
        recent = b"".join(data for second, data in self._seconds if now - second <= max_age)
        return recent[-TAIL_BYTES:].decode(errors="replace")

    def _trim(self) -> None:
        size = sum(len(data) for _, data in self._seconds)
        while self._seconds and size - len(self._seconds[0][1]) >= TAIL_BYTES:
            size -= len(self._seconds.popleft()[1])


class Outlet:
    """Passes a stream to a sink, with `prefix` before each line."""

    def __init__(self, sink: Sink, prefix: bytes = b"") -> None:
        self.sink = sink
        self._prefix = prefix
        self._mid_line = False

    def write(self, data: bytes) -> None:
        if self._prefix:
            lead = b"" if self._mid_line else self._prefix
            self._mid_line = not data.endswith(b"\n")
            data = lead + data[:-1].replace(b"\n", b"\n" + self._prefix) + data[-1:]
        self.sink.write(data)

    def finish(self) -> None:
        """Flush buffered output. Called when the stream ends."""


class FilteredOutlet(Outlet):
    """Passes on only the lines that contain one of `needles`."""

    def __init__(self, sink: Sink, prefix: bytes, needles: Sequence[bytes]) -> None:
        super().__init__(sink, prefix)
        self._needles = needles
        self._line = b""

    def write(self, data: bytes) -> None:
        *lines, self._line = (self._line + data).split(b"\n")
        self._pass(lines)
        if len(self._line) > _CHUNK:
            self.finish()

    def finish(self) -> None:
        if self._line:
            self._pass([self._line])
            self._line = b""

    def _pass(self, lines: list[bytes]) -> None:
        whole = (line + b"\n" for line in lines)
        if kept := b"".join(line for line in whole if any(n in line for n in self._needles)):
            super().write(kept)


class Stream:
    """A process writes to `inlet`. While a sink is full, reading pauses and the process blocks."""

    def __init__(self, outlets: Sequence[Outlet] = (), terminal: int | None = None) -> None:
        """With the descriptor `terminal`, the process gets a pseudo-terminal of the same size."""
        self._loop = asyncio.get_running_loop()
        self._outlets = outlets
        self._terminal = terminal
        self._fd, self.inlet = os.pipe() if terminal is None else _pseudo_terminal()
        self._open = self._inlet_open = True
        self._tail = Tail()
        self._partial_line = b""
        self._line_timer: asyncio.TimerHandle | None = None
        self._pause: asyncio.Task[None] | None = None
        self._copy_window_size()
        os.set_blocking(self._fd, False)
        self._loop.add_reader(self._fd, self._on_readable)

    def close_inlet(self) -> None:
        """Call this once the process has its own copy."""
        if self._inlet_open:
            self._inlet_open = False
            os.close(self.inlet)

    def tail(self, max_age: float = TAIL_SECONDS) -> str:
        """Return the end of everything written so far, even if the sinks are behind."""
        self._catch_up()
        return self._tail.text(self._loop.time(), max_age)

    def clear_tail(self) -> None:
        self._catch_up()
        self._tail = Tail()

    def last_line(self) -> str:
        """Return the last line, shortened and escaped so that a message can quote it."""
        lines = self.tail().strip().splitlines() or [""]
        return shortened(printable(lines[-1].strip()), _LONGEST_QUOTE, " ... ")

    def close(self) -> None:
        self.close_inlet()
        self._catch_up()
        self._shut()

    def hand_over(self) -> None:
        """Close the stream. If a process still writes to it, relay that output to the first sink.

        The relay process outlives the agent. Raises `OSError` if it cannot be started.
        """
        self._catch_up()
        if self._open:
            relay = subprocess.Popen(
                [sys.executable, "-I", "-S", _RELAY],
                stdin=self._fd,
                stdout=self._outlets[0].sink.fd if self._outlets else subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            in_thread(relay.wait).cancel()  # Nobody waits for the thread that reaps it.
        self._shut()

    def _on_readable(self) -> None:
        self._read()
        if self._open and any(outlet.sink.full for outlet in self._outlets):
            self._loop.remove_reader(self._fd)
            self._pause = self._loop.create_task(self._resume_when_flushed())

    async def _resume_when_flushed(self) -> None:
        for outlet in self._outlets:
            await outlet.sink.flushed()
        self._pause = None
        self._loop.add_reader(self._fd, self._on_readable)
        self._restart_line_timer()

    def _catch_up(self) -> None:
        """Read at most one pipeful, since another process may go on writing for ever."""
        if self._open:
            try:
                left = fcntl.fcntl(self._fd, fcntl.F_GETPIPE_SZ)
            except OSError:
                left = _TERMINAL_CAPACITY
            while left > 0 and (count := self._read()):
                left -= count

    def _read(self) -> int:
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # a pseudo-terminal's way to say "end of file"
            data = b""
        if not data:
            self._shut()
            return 0
        self._tail.add(data, self._loop.time())
        self._copy_window_size()
        lines, newline, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        self._pass(lines + newline)
        if len(self._partial_line) > _CHUNK:
            self._flush_partial_line()
        elif newline or self._line_timer is None:
            self._restart_line_timer()
        return len(data)

    def _restart_line_timer(self) -> None:
        if self._line_timer:
            self._line_timer.cancel()
        self._line_timer = (
            self._loop.call_later(_PARTIAL_LINE_WAIT, self._on_line_timeout)
            if self._partial_line
            else None
        )

    def _on_line_timeout(self) -> None:
        self._line_timer = None
        if self._pause is None:  # While paused, the rest of the line is probably still unread.
            self._flush_partial_line()

    def _flush_partial_line(self) -> None:
        self._pass(self._partial_line)
        self._partial_line = b""
        self._restart_line_timer()

    def _pass(self, data: bytes) -> None:
        if data:
            for outlet in self._outlets:
                outlet.write(data)

    def _copy_window_size(self) -> None:
        if self._terminal is not None:
            with suppress(OSError):
                size = fcntl.ioctl(self._terminal, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._fd, termios.TIOCSWINSZ, size)

    def _shut(self) -> None:
        if self._open:
            self._open = False
            if self._pause:
                self._pause.cancel()
            self._flush_partial_line()
            for outlet in self._outlets:
                outlet.finish()
            self._loop.remove_reader(self._fd)
            os.close(self._fd)


def _pseudo_terminal() -> tuple[int, int]:
    try:
        ours, theirs = os.openpty()
    except OSError:  # none is left, or the container has no /dev/pts
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    return ours, theirs
