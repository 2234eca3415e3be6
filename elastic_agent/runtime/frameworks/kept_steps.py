"""Tells the agent which of a trainer's checkpoints the job can roll back to."""

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures

from elastic_agent.runtime.frameworks.framework_checkpoints import Listing
from elastic_agent.runtime.threads import in_thread

FIRST_PAUSE = 1.0  # seconds; each further pause is twice as long
_LONGEST_PAUSE = 3600.0
_LAST_WAIT = 2.0


class KeptSteps:
    """Lists the checkpoints in a side thread, at the start and after each save.

    A trainer may write and delete in the background, and other ranks may still be writing. So the
    listing is repeated until it has the saved step, and has stopped changing.
    """

    def __init__(self, listing: Listing, report: Callable[[list[int]], None]) -> None:
        self._listing, self._report = listing, report
        self._usable: set[tuple[int, str]] = set()  # steps and paths, which are examined only once
        self._reported: list[int] | None = None
        self._awaited: int | None = None
        self._has_news, self._is_over = threading.Event(), False
        self._thread = in_thread(self._keep_listing)

    def note_save(self, step: int | None) -> None:
        """`step` is None if training could not resume from the checkpoint."""
        self._awaited = step
        self._has_news.set()

    def close(self) -> None:
        """List once more, unless the disk is slow."""
        self._is_over = True
        self._has_news.set()
        futures.wait([self._thread], _LAST_WAIT)

    def _keep_listing(self) -> None:
        pause = FIRST_PAUSE
        while True:
            is_last, is_settled = self._is_over, False
            with contextlib.suppress(OSError):  # The disk may be back after the pause.
                is_settled = self._list()
            if is_last:
                return
            has_given_up = pause > _LONGEST_PAUSE
            if self._has_news.wait(None if is_settled or has_given_up else pause):
                self._has_news.clear()
                pause = FIRST_PAUSE
            else:
                pause *= 2

    def _list(self) -> bool:
        """Report any change. Return whether no further change is expected."""
        self._usable = {
            (step, path)
            for step, path in self._listing.steps()
            if (step, path) in self._usable or self._listing.saved_by(path) is not None
        }
        steps = sorted({step for step, _ in self._usable})
        if steps == self._reported:
            return self._awaited is None or self._awaited in steps
        self._report(steps)
        self._reported = steps
        return False
