"""Detects that a script is writing its own checkpoint, so that a restart does not cut it off.

A save is a burst of writes to storage, or a changing file that a worker or its child has open for
writing. Logs do not count: many scripts write one until they are killed.
"""

import asyncio
import math
import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from elastic_agent.process import inspection
from elastic_agent.process.threads import in_thread

LOOK_EVERY = 0.05
# This many bytes between two polls count as a save, even if no file was seen open.
BURST = 1 << 20

_NOT_ON_DISK = re.compile(r"/(dev|proc|sys)/.*|.* \(deleted\)|[^/].*")
# Logs, locks, and the binary files of experiment trackers and profilers.
_LOG_NAME = re.compile(
    r".*(\.(log|out|err|lock|wandb|qdstrm|(db|sqlite3?)(-[a-z]+)?)|/events\.out\.tfevents\.[^/]*)"
)
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_SAMPLE = 4096  # bytes from the end of a file, which show whether it has lines of text


@dataclass(frozen=True)
class Pauses:
    """The seconds without a write after which a save counts as over."""

    within_a_file: float
    between_files: float


# Every worker is checked before its signal, so a false alarm here must cost little time.
BEFORE_SIGNAL = Pauses(within_a_file=1.0, between_files=0.25)
# A worker that outlives its signal may be handling that signal by saving.
AFTER_SIGNAL = Pauses(within_a_file=5.0, between_files=2.0)


class SaveWatch:
    def __init__(self, list_pids: Callable[[], list[int]], pauses: Pauses) -> None:
        self._list_pids, self._pauses = list_pids, pauses
        self._versions: dict[str, tuple[int, int]] = {}  # each file's size and time of change
        self._changed_at: dict[str, float] = {}
        self._written: dict[int, int] = {}  # by pid
        self._busy_until = -math.inf

    async def until_idle(self, at_least: float, on_delay: Callable[[], None]) -> None:
        """Wait `at_least` seconds, and then without a limit for as long as a save goes on.

        `on_delay` is called once if a save prolongs the wait.
        """
        earliest, is_delayed = time.monotonic() + at_least, False
        while True:
            is_saving = await in_thread(self._is_saving)
            if (left := earliest - time.monotonic()) <= 0:
                if not is_saving:
                    return
                if not is_delayed:
                    is_delayed = True
                    on_delay()
            await asyncio.sleep(min(left, LOOK_EVERY) if left > 0 else LOOK_EVERY)

    def _is_saving(self) -> bool:
        """Blocks for as long as the file system of any open file does not answer."""
        written = {pid: inspection.bytes_written(pid) for pid in self._list_pids()}
        burst = sum(count - self._written.get(pid, count) for pid, count in written.items())
        self._written = written
        writers = [pid for pid in written if self._is_writing_a_file(pid)]
        if writers or burst >= BURST:
            self._busy_until = time.monotonic() + self._pauses.between_files
        return time.monotonic() < self._busy_until

    def _is_writing_a_file(self, pid: int) -> bool:
        idle_times = []
        for link, path in inspection.open_files(pid).items():
            if _NOT_ON_DISK.fullmatch(path) or _LOG_NAME.fullmatch(path):
                continue
            with suppress(OSError):  # The file has been closed since it was listed.
                if inspection.is_open_for_writing(link):
                    status = os.stat(link)
                    if stat.S_ISREG(status.st_mode) and not _has_lines(link, status.st_size):
                        idle_times.append(self._idle_time(path, status))
        if not idle_times:
            return False
        # `fsync` can take long, and changes nothing that we can see.
        return min(idle_times) < self._pauses.within_a_file or inspection.waits_for_disk(pid)

    def _idle_time(self, path: str, status: os.stat_result) -> float:
        """Return the seconds since the file last changed.

        A file server's clock may differ from ours, so we trust its time only on the first poll.
        """
        version, now = (status.st_size, status.st_mtime_ns), time.monotonic()
        if path not in self._versions:
            self._changed_at[path] = now - abs(time.time() - status.st_mtime)
        elif version != self._versions[path]:
            self._changed_at[path] = now
        self._versions[path] = version
        return now - self._changed_at[path]


def _has_lines(path: str, size: int) -> bool:
    with open(path, "rb", buffering=0) as file:
        end = os.pread(file.fileno(), _SAMPLE, max(0, size - _SAMPLE))
    return (b"\n" in end or b"\r" in end) and not _BINARY.search(end)
