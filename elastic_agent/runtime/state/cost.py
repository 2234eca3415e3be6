"""Estimates the seconds that one snapshot takes from training."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

# The CPU seconds that this process cannot time: in the snapshot server, in the store, for the next
# step's fingerprint, and to refill the caches. Without them, small snapshots would seem free.
_ELSEWHERE = 0.002


class Cost:
    """Create this in the training thread. The side thread then adds its part."""

    def __init__(self) -> None:
        self.held_up = 0.0  # the seconds for which the training thread or its GPU has waited
        self._thread = threading.get_native_id()
        self._delay_before = self._copy_time = self._copied_at = 0.0

    @contextlib.contextmanager
    def of_copy(self) -> Iterator[None]:
        self._delay_before, began = self._delay(), time.thread_time()
        yield
        self._copied_at = time.thread_time()
        self._copy_time = self._copied_at - began

    def total(self) -> float:
        """Call this in the side thread, whose work since the copy has held the GIL.

        Work in the background is free if a core is idle. Otherwise it shows as time for which the
        training thread has waited for a core. The snapshot server works about as long as the copy
        takes, and any further delay is not the snapshot's.
        """
        delay = min(self._delay() - self._delay_before, 2 * self._copy_time)
        return self.held_up + delay + time.thread_time() - self._copied_at + _ELSEWHERE

    def _delay(self) -> float:
        """Return the seconds for which the training thread has been ready to run, but has not."""
        with contextlib.suppress(OSError):  # Not every kernel counts them.
            nanoseconds = Path(f"/proc/self/task/{self._thread}/schedstat").read_text().split()[1]
            return int(nanoseconds) / 1e9
        return 0.0
