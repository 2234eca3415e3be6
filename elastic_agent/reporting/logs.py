"""Our own log, on standard error."""

import contextlib
import logging
import logging.handlers
import queue
import sys
from collections.abc import Callable, Iterator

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


@contextlib.contextmanager
def logging_to_stderr(node: str | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that changes the node's name. A command has none, and logs bare lines.

    An agent logs through a thread, so that a stalled terminal or pipe cannot cost it its lease.
    """
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    stderr = logging.StreamHandler(sys.stderr)
    stderr.setFormatter(formatter := _Formatter(node))
    listener = logging.handlers.QueueListener(records, stderr)
    loggers = [logging.getLogger(name) for name in ("elastic_agent", "rendezvous")]
    for logger in loggers:
        logger.handlers = [stderr if node is None else logging.handlers.QueueHandler(records)]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    listener.start()
    try:
        yield lambda name: setattr(formatter, "node", name)
    finally:
        listener.stop()
        for logger in loggers:
            logger.handlers, logger.propagate = [], True
