"""Shows each traceback on the console only once, until the job has begun to train.

A mistake in a script makes every rank print the same traceback in every round. Log files get all.
"""

import re
from collections.abc import Callable

from elastic_agent.process.sinks import Sink
from elastic_agent.process.streams import Outlet

_RANK = re.compile(rb"(?m)^\[rank[0-9]+\]: ?")
# The first line of a traceback, of a syntax error, and of argparse's complaint.
_FIRST_LINE = re.compile(
    rb'Traceback \(most recent call last\):\n|  File "[^"]*", line [0-9]+\n|usage: .*\n'
)
_MOST_LINES = 1000
_MOST_REMEMBERED = 64


class Tracebacks:
    """The tracebacks that the console has shown."""

    def __init__(self) -> None:
        self._shown: list[bytes] = []

    def is_repeat(self, lines: list[bytes]) -> bool:
        text = _RANK.sub(b"", b"".join(lines))
        if text in self._shown:
            return True
        self._shown = [*self._shown, text][-_MOST_REMEMBERED:]
        return False

    def is_start_of_one(self, text: bytes) -> bool:
        start = _RANK.sub(b"", text)
        return any(shown.startswith(start) for shown in self._shown)

    def has_shown(self, error: str) -> bool:
        """Whether a shown traceback's last line matches `error`, which may be shortened."""
        start = error.partition(" ... ")[0].encode()
        return bool(start) and any(text.splitlines()[-1].startswith(start) for text in self._shown)


class OnceOutlet(Outlet):
    """Buffers a traceback until it is complete. Of a repeat, only the last line is written."""

    def __init__(
        self, sink: Sink, prefix: bytes, tracebacks: Tracebacks, is_on: Callable[[], bool]
    ) -> None:
        super().__init__(sink, prefix)
        self._tracebacks, self._is_on = tracebacks, is_on
        self._held: list[bytes] = []
        self._unfinished = b""

    def write(self, data: bytes) -> None:
        if not (self._held or self._is_on()):
            super().write(data)
            return
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        passed = b"".join(self._take(line + b"\n") for line in lines)
        if not self._held:
            passed, self._unfinished = passed + self._unfinished, b""
        if passed:
            super().write(passed)
        if len(self._held) > _MOST_LINES or len(self._unfinished) > 1 << 16:
            self._release()

    def finish(self) -> None:
        # A worker may be stopped in the middle of a repeat.
        if not self._tracebacks.is_start_of_one(b"".join(self._held) + self._unfinished):
            self._release()

    def _release(self) -> None:
        if self._held:
            super().write(b"".join(self._held) + self._unfinished)
            self._held, self._unfinished = [], b""

    def _take(self, line: bytes) -> bytes:
        """Take in one line, and return the output that can be written now."""
        text = _RANK.sub(b"", line)
        if not (self._held or _FIRST_LINE.fullmatch(text)):
            return line
        self._held.append(line)
        if len(self._held) == 1 or text[:1].isspace():
            return b""
        lines, self._held = self._held, []
        return b"(as above) " + line if self._tracebacks.is_repeat(lines) else b"".join(lines)
