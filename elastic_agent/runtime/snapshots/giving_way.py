"""Lets background work leave the cores to training while none is idle.

A nice value would not do. Linux compares nice values only within a cgroup or a session, and every
worker has a session of its own.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_CHECK_EVERY = 0.0005  # seconds of work
_PAUSE = 0.005
_MOST_PAUSES = 40  # in all, so that a machine that stays busy cannot starve the work


def giving_way(pieces: Iterable[T]) -> Iterator[T]:
    """Yield the pieces of some work, with pauses while more threads want to run than can."""
    pauses, checked_at = 0, time.thread_time()
    for piece in pieces:
        if time.thread_time() - checked_at > _CHECK_EVERY:
            while pauses < _MOST_PAUSES and _runnable_threads() > (os.cpu_count() or 1):
                time.sleep(_PAUSE)
                pauses += 1
            checked_at = time.thread_time()
        yield piece


def _runnable_threads() -> int:
    with contextlib.suppress(OSError):  # A sandbox may hide the file.
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return 0
