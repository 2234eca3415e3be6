"""Copies tensors in host memory from a side thread, and verifies that none changed meanwhile.

A tensor's `_version` misses writes through `.data`. A checksum at the commit misses nothing, but
takes half as long as the copy. So once a script has passed the checksums a few times, the flag that
torch keeps for copy-on-write takes their place. torch clears that flag whenever it hands out a
writable pointer to a storage, before anything can be written.
"""

import contextlib
import ctypes
import errno
import math
import os
import threading
import time
from collections.abc import Sequence

import torch

from elastic_agent.runtime.snapshots.buffer import Buffer, checksum_of
from elastic_agent.runtime.state.copying.batches import Piece, batches_of

_SMALLEST = 32 << 10  # A smaller tensor is quicker to copy at once than to verify.
_BATCH = 64 << 20
_PADDING = ctypes.create_string_buffer(64)
# These catch a script that writes through a pointer which it has kept, as by DLPack.
_COPIES_WITH_CHECKSUMS = 2


class Trust:
    """Decides whether a script's copies still need checksums."""

    def __init__(self) -> None:
        self._checksums_left: float = _COPIES_WITH_CHECKSUMS

    @property
    def needs_checksums(self) -> bool:
        return self._checksums_left > 0

    def note_copy(self, *, are_flags_set: bool) -> None:
        """Some operations ask for a writable pointer only to read, so that flags are of no use."""
        self._checksums_left = self._checksums_left - 1 if are_flags_set else math.inf


class HostCopy:
    """The overlapped copy of one set of tensors, which can be repeated while they stay in place."""

    def __init__(self, tensors: Sequence[tuple[int, Piece]], trust: Trust) -> None:
        self._trust = trust
        self._sources = [(offset, _memory_at(*piece)) for offset, piece in tensors]
        self._batches = [
            (batch.offset, batch.size, [_memory_at(*piece) for piece in batch.pieces])
            for batch in batches_of(tensors, ctypes.addressof(_PADDING), _BATCH)
        ]
        self._flagged: list[torch.Tensor] = []
        self._checksums: dict[int, str] = {}  # by index in `_sources`
        self._lock = threading.Lock()
        self._is_written: bool | None = None  # None until the copy has been made
        self._are_flags_set = False
        self._step_waits_since = math.inf
        self.step_has_waited = 0.0  # seconds

    @staticmethod
    def can_copy(tensor: torch.Tensor) -> bool:
        return tensor.nbytes >= _SMALLEST

    def begin(self, tensors: Sequence[torch.Tensor], buffer: Buffer) -> None:
        """Note what the tensors hold. `finish` makes the copy."""
        self._buffer, self._is_written, self._step_waits_since = buffer, None, math.inf
        self._flagged, self._checksums = [], {}
        for index, tensor in enumerate(tensors):
            if is_flagged := _set_flag(tensor):
                self._flagged.append(tensor)
            if self._trust.needs_checksums or not is_flagged:
                self._checksums[index] = checksum_of(self._sources[index][1])

    def finish(self) -> bool:
        """Copy, and return whether the buffer has the values that `begin` saw."""
        self._copy_once()
        self._trust.note_copy(are_flags_set=self._are_flags_set)
        is_known = self._are_flags_set or len(self._checksums) == len(self._sources)
        return bool(self._is_written) and is_known and self._has_right_checksums()

    def before_step(self) -> None:
        self._step_waits_since = time.perf_counter()
        self._copy_once()
        # Clear the flags here, because torch forbids that inside an optimizer's parallel loop.
        flagged, self._flagged = self._flagged, []
        for tensor in flagged:
            tensor.data_ptr()

    def _copy_once(self) -> None:
        with self._lock:
            if self._is_written is None:
                self._is_written = self._write()
                self._are_flags_set = all(map(_is_flagged, self._flagged))
                self.step_has_waited = max(0.0, time.perf_counter() - self._step_waits_since)

    def _write(self) -> bool:
        """A system call needs no GIL, and does not crash on memory that the script has freed."""
        fd = self._buffer.fd
        try:
            return all(os.pwritev(fd, parts, at) == size for at, size, parts in self._batches)
        except OSError as error:
            if error.errno == errno.EFAULT:
                return False
            raise

    def _has_right_checksums(self) -> bool:
        memory = self._buffer.mapped()
        copies = (memory[offset : offset + len(source)] for offset, source in self._sources)
        return all(
            checksum_of(copy) == self._checksums[index]
            for index, copy in enumerate(copies)
            if index in self._checksums
        )


def _set_flag(tensor: torch.Tensor) -> bool:
    """Return False if the flag cannot be set, or would miss writes.

    The clone is dropped at once, so the next write keeps the memory and copies nothing. A storage
    that is not resizable shares its memory with NumPy, a file or another process.
    """
    if tensor.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):  # The memory has its own allocator, as if pinned.
            torch._lazy_clone(tensor)
            return True
    return False


def _is_flagged(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
