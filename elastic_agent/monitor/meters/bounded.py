"""A repeated blocking call that may never return, such as one into a broken driver."""

import asyncio
import logging
from collections.abc import Callable
from typing import Generic, TypeVar

from elastic_agent.process.threads import in_thread

T = TypeVar("T")
log = logging.getLogger(__name__)


class BoundedCall(Generic[T]):
    """Runs at most one thread at a time, and waits for it for at most `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._call: asyncio.Future[T | None] | None = None  # until its result has been taken
        self._is_obsolete = False

    async def run(self, read: Callable[[], T]) -> T | None:
        """Return the newest result that has not been returned yet, or None if there is none.

        A result that comes too late is kept for the next call. Otherwise a node on which `read` is
        always slow would never be measured.
        """
        late = self._take_result()
        if self._call is None:
            try:
                self._call = in_thread(lambda: _or_none(read))
            except RuntimeError:  # The agent has reached its limit of threads.
                return late
            self._is_obsolete = False
        await asyncio.wait([self._call], timeout=self._timeout)
        fresh = self._take_result()
        return late if fresh is None else fresh

    def discard(self) -> None:
        """Never return the result of a call that has already begun."""
        self._is_obsolete = True

    def _take_result(self) -> T | None:
        if self._call is None or not self._call.done():
            return None
        result, self._call = self._call.result(), None
        return None if self._is_obsolete else result


def _or_none(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Exception:
        log.debug("a measurement of the workers' use of this node failed", exc_info=True)
        return None
