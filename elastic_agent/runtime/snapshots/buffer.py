"""A piece of shared memory that holds one snapshot, and a label that identifies it.

    label     JSON in a fixed space, all zeros unless the snapshot is whole
    manifest  its length, and then JSON with an `Entry` for each tensor
    tensors   in the manifest's order, each aligned

A writer clears the label first and writes it last. So a process may be killed at any moment, and
whoever opens the buffer next finds a whole snapshot or none.
"""

import json
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from elastic_agent.runtime.snapshots import pages

_LABEL_SPACE = 4096
_ALIGNMENT = 64
_AT_ONCE = 4 << 20  # bytes that are copied or hashed with the GIL held


class Entry(NamedTuple):
    """Describes one tensor."""

    dtype: str  # such as "torch.float32"
    shape: list[int]
    size: int  # in bytes
    # For a shard: the shape of the whole tensor, and the shard's offset in it.
    whole: list[int] | None = None
    start: list[int] | None = None
    is_borrowed: bool = False  # The bytes are in the lender's snapshot, under the same name.


class Label(NamedTuple):
    series: str  # identifies the run and the `State`
    rank: int
    version: str
    at_exit: bool = False  # The snapshot counts only if its worker went on to exit 0.
    lender: int | None = None  # the rank whose snapshot of this version has the borrowed tensors
    sealed_at: float = 0.0  # on this machine's monotonic clock


def version_of(step: int, session: str, update: int = 0, round_: int = 0) -> str:
    """Name a snapshot. The name includes the session, as a repeated step may come out differently.

    Versions sort by step, and then by round. `update` is the code's version, if that is on trial.
    """
    return f"{step:020d}-{round_:09d}-{session}" + (f"-update{update}" if update else "")


def update_of(version: str) -> int:
    """Return the version of the code that was on trial when the snapshot was taken, or 0."""
    return int(version.partition("-update")[2] or 0)


def is_from_trial(version: str, update: int) -> bool:
    return update != 0 and update_of(version) == update


def step_of(version: str) -> int:
    return int(version.partition("-")[0])


def round_of(version: str) -> int:
    return int(version.split("-")[1])


def digest_of(entry: Entry, data: memoryview) -> str:
    """Equal digests show which tensors are the same on two ranks. Checkpoints store them too."""
    return f"{entry.dtype}{entry.shape}{checksum_of(data)}"


def checksum_of(*parts: memoryview) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        for offset in range(0, len(part), _AT_ONCE):
            digest.update(part[offset : offset + _AT_ONCE])
    return digest.hexdigest()


def copy_bytes(to: memoryview, source: memoryview) -> None:
    """Copy in pieces, so that other threads get the GIL in between."""
    for offset in range(0, len(to), _AT_ONCE):
        to[offset : offset + _AT_ONCE] = source[offset : offset + _AT_ONCE]


class Layout:
    """Where a snapshot's tensors go in a buffer, and how large the buffer must be."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self.manifest = json.dumps(entries).encode()
        self.size = _LABEL_SPACE + 8 + len(self.manifest)
        self._places: dict[str, slice] = {}
        for name, entry in entries.items():
            if not entry.is_borrowed:
                offset = self.size + -self.size % _ALIGNMENT
                self.size = offset + entry.size
                self._places[name] = slice(offset, self.size)

    @classmethod
    def of(cls, manifest: Mapping[str, list[object]]) -> "Layout":
        """Build a layout from a manifest that was read from JSON."""
        return cls({name: Entry._make(fields) for name, fields in manifest.items()})

    def offset_of(self, name: str) -> int:
        return int(self._places[name].start)

    def views(self, memory: memoryview) -> dict[str, memoryview]:
        return {name: memory[place] for name, place in self._places.items()}


class Buffer:
    """One process's view of a buffer. The caller keeps ownership of the descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._mapped = memoryview(b"")

    @property
    def label(self) -> Label | None:
        try:
            return Label._make(json.loads(os.pread(self.fd, _LABEL_SPACE, 0).rstrip(b"\0")))
        except ValueError:  # The label is blank, or is being written at this moment.
            return None

    @property
    def capacity(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def allocated(self) -> int:
        """The bytes that have memory. While the buffer grows, that is less than its capacity."""
        return 512 * os.fstat(self.fd).st_blocks

    def mapped(self) -> memoryview:
        if len(self._mapped) != (capacity := self.capacity):
            self._mapped = pages.mapped(self.fd, capacity)
        return self._mapped

    def unmap(self) -> None:
        self._mapped = memoryview(b"")

    def clear(self) -> None:
        os.pwrite(self.fd, bytes(_LABEL_SPACE), 0)

    def begin(self, layout: Layout) -> dict[str, memoryview]:
        """Discard the current snapshot, and return where to write each tensor of the next."""
        self.clear()
        os.pwrite(self.fd, len(layout.manifest).to_bytes(8, "big") + layout.manifest, _LABEL_SPACE)
        return layout.views(self.mapped())

    def seal(self, label: Label) -> None:
        os.pwrite(self.fd, json.dumps(label._replace(sealed_at=time.monotonic())).encode(), 0)

    def read(self) -> tuple[Layout, dict[str, memoryview]]:
        length = int.from_bytes(os.pread(self.fd, 8, _LABEL_SPACE), "big")
        layout = Layout.of(json.loads(os.pread(self.fd, length, _LABEL_SPACE + 8)))
        return layout, layout.views(self.mapped())
