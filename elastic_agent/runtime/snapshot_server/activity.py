"""Tells a save that is slow from one that is stuck.

A save makes progress while any rank writes to the disk, or computes. A thread that waits for a
stalled disk or for another rank does neither.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastic_agent.runtime.store_collectives import StoreCollectives

_POLL_INTERVAL = 0.5
_LEAST_CPU_SECONDS = 0.05


class Activity:
    """The progress of all saves in one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._writes = 0
        self._cpu_seconds: dict[int, float] = {}  # by thread clock, at the last progress
        self._connect: Callable[[], StoreCollectives] | None = None

    def note_write(self) -> None:
        self._writes += 1

    @contextlib.contextmanager
    def of_this_thread(self) -> Iterator[None]:
        """Count the calling thread's use of the CPU as progress."""
        clock = time.pthread_getcpuclockid(threading.get_ident())
        with self._lock:
            self._cpu_seconds[clock] = time.clock_gettime(clock)
        try:
            yield
        finally:
            with self._lock:
                del self._cpu_seconds[clock]

    def share_through(self, collectives: "StoreCollectives") -> None:
        """From now on, share progress with the other nodes, through the collectives' store."""
        self._connect = collectives.clone

    def watch(self, on_progress: Callable[[], None], until: threading.Event) -> None:
        """Call `on_progress` for as long as this node or any other makes progress."""
        collectives, writes, last_news = None, self._writes, ""
        while not until.wait(_POLL_INTERVAL):
            has_written, writes = writes != self._writes, self._writes
            if is_active := self._has_computed() or has_written:
                on_progress()
            if self._connect is None:
                continue
            with contextlib.suppress(RuntimeError):  # torch raises this if the store has gone.
                collectives = collectives or self._connect()
                if is_active:
                    collectives.put("progress", secrets.token_hex(8))
                if (news := collectives.put_if_new("progress", "")) != last_news:
                    last_news = news
                    on_progress()

    def _has_computed(self) -> bool:
        with self._lock:
            now = {clock: time.clock_gettime(clock) for clock in self._cpu_seconds}
            if sum(now.values()) - sum(self._cpu_seconds.values()) < _LEAST_CPU_SECONDS:
                return False
            self._cpu_seconds = now
            return True
