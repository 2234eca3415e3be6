"""Our own log, on standard error."""

import contextlib
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from elastic_agent.process.sinks import Sink, open_stderr
from rendezvous.util.text import printable


class _Formatter(logging.Formatter):
    def __init__(self, node: str | None) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self.node = node

    def format(self, record: logging.LogRecord) -> str:
        time = f"{self.formatTime(record, self.datefmt)}.{int(record.msecs):03d}"
        prefix = "" if self.node is None else f"[resilient {time} {self.node}] "
        message = record.getMessage()
        # An error may list several mistakes, or have a traceback.
        lines = message.split("\n") if record.levelno >= logging.ERROR else [message]
        return "\n".join(printable(prefix + line) for line in lines)


class _SinkStream(io.TextIOBase):
    def __init__(self, sink: Sink) -> None:
        self._sink, self._lock = sink, threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            self._sink.write(text.encode(errors="backslashreplace"))
        return len(text)

    def fileno(self) -> int:
        return 2


@contextlib.contextmanager
def stderr_that_never_blocks() -> Iterator[None]:
    """Have a thread write this process's standard error, including torch's own warnings.

    A stalled terminal or pipe must neither cost an agent its lease nor keep it from exiting.
    """
    real, sink = sys.stderr, open_stderr()
    try:
        _replace_stderr(_SinkStream(sink))
        yield
    finally:
        _replace_stderr(real)
        sink.close()
        sink.join()


def _replace_stderr(stream: Any) -> None:
    # Only this private list has the handlers that libraries have created but not yet attached.
    for reference in list(vars(logging)["_handlerList"]):
        handler = reference()
        if sys.stderr and getattr(handler, "__dict__", {}).get("stream") is sys.stderr:
            handler.stream = stream
    sys.stderr = stream


@contextlib.contextmanager
def logging_to_stderr(node: str | None) -> Iterator[Callable[[str], None]]:
    """Yield a function that renames the node in the prefix. With no `node` there is no prefix."""
    stderr = logging.StreamHandler(sys.stderr)
    stderr.setFormatter(formatter := _Formatter(node))
    loggers = [logging.getLogger(name) for name in ("elastic_agent", "rendezvous")]
    for logger in loggers:
        logger.handlers = [stderr]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield lambda name: setattr(formatter, "node", name)
    finally:
        for logger in loggers:
            logger.handlers, logger.propagate = [], True
