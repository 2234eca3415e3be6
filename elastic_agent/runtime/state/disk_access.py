"""Bounds the time that one restore waits for a file system, and decides what a failure means."""

import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints.access import is_lasting, retrying, system_failure
from elastic_agent.runtime.errors import DiskError, last_line
from elastic_agent.runtime.threads import in_thread

T = TypeVar("T")

LISTING_WAIT = 60.0  # seconds for each attempt, if the restore needs the disk
OPTIONAL_WAIT = 5.0  # seconds for all attempts together, if the state is in memory
OPTIONAL_RETRY = 0.5


class DiskAccess:
    """One rank's access to the disk in one restore.

    While the state is in memory the disk `is_optional`: its first failure is a warning, and the
    restore then leaves the disk alone. Otherwise a failure raises `DiskError`, because the
    unreadable files may hold the newest state.
    """

    def __init__(self, *, is_optional: bool = False) -> None:
        self.is_optional = is_optional
        self.has_failed = False
        self._waited = 0.0

    def attempt(self, work: Callable[[], T], where: object) -> T | None:
        """Return the result of some short work on `where`, or None if the optional disk fails.

        Work that stalls is left running in its thread.
        """
        if self.has_failed:
            return None
        limit = OPTIONAL_WAIT - self._waited if self.is_optional else LISTING_WAIT
        began, future = time.monotonic(), in_thread(lambda: self.retrying(work))
        is_done = futures.wait([future], limit).done
        self._waited += time.monotonic() - began
        error = future.exception() if is_done else TimeoutError("the file system does not answer")
        if error is None:
            return future.result()
        self.fail(where, error)
        return None

    def retrying(self, work: Callable[[], T]) -> T:
        """Retry long work, such as reading tensors, in this thread and with no time limit."""
        return retrying(work, OPTIONAL_RETRY if self.is_optional else None)

    def fail(self, where: object, error: BaseException) -> None:
        """Warn if the disk is optional, and raise otherwise."""
        failure = system_failure(error) or error
        text = f"cannot use {where}: {last_line(failure).rstrip('.')}."
        if self.is_optional:
            self.has_failed = True
            notice(f"warning: {text} The state is in memory, so the job continues.")
            return
        fix = "Check the file system and this node's memory. A restart tries again."
        if is_lasting(failure):
            fix = "Give a folder that every rank can read and write."
        raise DiskError(f"{text} {fix}") from None
