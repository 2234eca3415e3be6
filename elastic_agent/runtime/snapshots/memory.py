"""Grows buffers, unless that would get the job killed for lack of memory.

The kernel does not refuse shared memory at a cgroup's limit. It kills a process instead.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from elastic_agent.runtime.cgroups import cgroups
from elastic_agent.runtime.errors import NoRoomError
from elastic_agent.runtime.snapshots import pages
from elastic_agent.runtime.snapshots.buffer import Buffer

# A snapshot's size varies a little from step to step, with what is pickled.
HEADROOM = 1 << 20
# The file with a cgroup's limit, the file with its usage, and the prefix of rows in memory.stat.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("memory.max", "memory.current", "")


def amount(size: int) -> str:
    if 0 < size < 1 << 20:
        return "less than 1 MiB"
    if size < 10 << 30:
        return f"{size / 2**20:.0f} MiB"
    return f"{size / 2**30:.1f}".removesuffix(".0") + " GiB"


def available(root: Path = Path("/")) -> tuple[int, str]:
    """Return the bytes that this process can still allocate, and the name of the tightest limit."""
    machine = _rows(root / "proc/meminfo")["MemAvailable:"] << 10
    return min([(machine, "this machine"), *_left_in_cgroups(root)])


class Memory:
    """The memory of all buffers on this node."""

    def __init__(
        self, buffers: Sequence[Buffer], on_growth: Callable[[int], None] = lambda total: None
    ) -> None:
        self._buffers, self._on_growth = buffers, on_growth
        self._lock = threading.Lock()
        self._reserved: dict[object, int] = {}  # bytes that the kernel does not count as used yet

    def grow(self, buffers: Sequence[Buffer], size: int, what: str) -> None:
        """Grow each buffer to at least `size` bytes, content intact, or raise `NoRoomError`."""
        with self._lock:
            if small := {buffer: buffer.capacity for buffer in buffers if buffer.capacity < size}:
                self._check(sum(size + HEADROOM - had for had in small.values()), what)
                for buffer in small:
                    os.ftruncate(buffer.fd, size + HEADROOM)
                self._on_growth(sum(buffer.capacity for buffer in self._buffers))
        # Allocate outside the lock: it takes seconds, and all of a node's ranks do it at once.
        for buffer, had in small.items():
            pages.allocate(buffer.fd, had, size + HEADROOM)

    def can_spare(self, size: int) -> bool:
        """Whether optional memory leaves half as much free as all buffers take.

        That is more than the copies in a save need, with a margin for the script.
        """
        with self._lock:
            taken = size + sum(buffer.capacity for buffer in self._buffers)
            return self._room()[0] - size >= taken / 2

    def resize(self, buffer: Buffer, size: int, what: str) -> None:
        """Clear a buffer and `grow` it, or shrink it if far too large. Nobody may be reading it."""
        buffer.clear()
        if buffer.capacity > 2 * (size + HEADROOM):
            os.ftruncate(buffer.fd, size + HEADROOM)
        self.grow([buffer], size, what)

    @contextlib.contextmanager
    def reserving(self, size: int, what: str) -> Iterator[Callable[[int], None]]:
        """Reserve `size` bytes against the other ranks while the caller fills private memory.

        Yields a function, to which the caller passes the size of each part that it has filled.
        """
        key = object()

        def filled(part: int) -> None:
            with self._lock:
                self._reserved[key] -= part

        with self._lock:
            self._check(size, what)
            self._reserved[key] = size
        try:
            yield filled
        finally:
            with self._lock:
                del self._reserved[key]

    def _room(self) -> tuple[int, str]:
        """Return `available`, less the memory that is promised but not yet allocated."""
        promised = sum(max(0, buffer.capacity - buffer.allocated) for buffer in self._buffers)
        promised += sum(self._reserved.values())
        room, limit = available()
        return room - promised, limit

    def _check(self, size: int, what: str) -> None:
        room, limit = self._room()
        if size > room:
            raise NoRoomError(
                f"{what} would take {amount(size)} more, and {limit} has "
                f"{amount(max(0, room))} left. Give the job more memory, or give "
                "restore() less state"
            )


def _left_in_cgroups(root: Path) -> Iterator[tuple[int, str]]:
    """Yield the bytes left in each of this process's cgroups. The page cache counts as free."""
    for group, folder, is_v2 in cgroups(
        "memory", root / "sys/fs/cgroup", root / "proc/self/cgroup"
    ):
        limit, usage, prefix = _CGROUP_V2 if is_v2 else _CGROUP_V1
        with contextlib.suppress(OSError, ValueError):  # There is no limit, or it is "max".
            most, used = (int((folder / name).read_text()) for name in (limit, usage))
            rows = _rows(folder / "memory.stat")
            cache = sum(rows.get(f"{prefix}{row}", 0) for row in ("active_file", "inactive_file"))
            yield most - used + cache, f"the cgroup {group}, with its limit of {amount(most)},"


def _rows(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
