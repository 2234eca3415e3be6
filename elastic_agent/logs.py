"""The agent's own log, on standard error."""

import contextlib
import logging
import logging.handlers
import queue
import sys
from collections.abc import Iterator

from rendezvous.text import printable


class _Formatter(logging.Formatter):
    def __init__(self, node: str) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self._node = node

    def format(self, record: logging.LogRecord) -> str:
        time = f"{self.formatTime(record, self.datefmt)}.{int(record.msecs):03d}"
        return printable(f"[resilient {time} {self._node}] {record.getMessage()}")


@contextlib.contextmanager
def logging_to_stderr(node: str) -> Iterator[None]:
    """Log through a thread, so that a stalled terminal or pipe cannot cost the agent its lease."""
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    stderr = logging.StreamHandler(sys.stderr)
    stderr.setFormatter(_Formatter(node))
    listener = logging.handlers.QueueListener(records, stderr)
    for name in ("elastic_agent", "rendezvous"):
        logger = logging.getLogger(name)
        logger.handlers = [logging.handlers.QueueHandler(records)]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    listener.start()
    try:
        yield
    finally:
        listener.stop()
