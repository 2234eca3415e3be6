"""Copies tensors in host memory from a side thread, and verifies that none changed meanwhile.

A tensor's `_version` misses writes through `.data`, NumPy or a raw pointer. A checksum at the
commit misses nothing, but takes half as long as the copy. So where the kernel can watch pages, only
the bytes on a tensor's first and last page get a checksum.
"""

import ctypes
import errno
import math
import os
import threading
import time
from collections.abc import Sequence

import torch

from elastic_agent.runtime.checkpoints.tensors import memory_at
from elastic_agent.runtime.snapshots.buffer import Buffer, checksum_of
from elastic_agent.runtime.state.copying.batches import Piece, batches_of
from elastic_agent.runtime.state.copying.page_watch import PageWatch, whole_pages_in
from elastic_agent.runtime.threads import done, in_thread

_SMALLEST = 128 << 10  # A smaller tensor is quicker to copy at once than to verify.
_BATCH = 64 << 20
_PADDING = ctypes.create_string_buffer(64)

_Part = tuple[int, memoryview]  # of a tensor: its offset in the buffer, and the script's memory


class HostCopy:
    """The overlapped copy of one set of tensors, which can be repeated while they stay in place."""

    def __init__(self, tensors: Sequence[tuple[int, torch.Tensor]]) -> None:
        """Each tensor comes with its offset in the buffer."""
        pieces = [(offset, Piece(one.data_ptr(), one.nbytes)) for offset, one in tensors]
        self._batches = [
            (batch.offset, batch.size, [memory_at(*piece) for piece in batch.pieces])
            for batch in batches_of(pieces, ctypes.addressof(_PADDING), _BATCH)
        ]
        self._everything = [(offset, memory_at(*piece)) for offset, piece in pieces]
        self._unwatched: list[_Part] = []
        spans = []
        for (offset, memory), (_, tensor) in zip(self._everything, tensors, strict=True):
            if _may_have_other_writers(tensor):
                self._unwatched.append((offset, memory))
                continue
            spans.append(span := range(tensor.data_ptr(), tensor.data_ptr() + len(memory)))
            inside = whole_pages_in(span)
            head, tail = inside.start - span.start, inside.stop - span.start
            self._unwatched += [(offset, memory[:head]), (offset + tail, memory[tail:])]
        self._watch, self._collapsing = PageWatch(spans), done()
        self._lock = threading.Lock()
        self._is_copied: bool | None = None  # None until the copy has been tried
        self._step_waits_since = math.inf
        self.step_has_waited = 0.0  # seconds

    @staticmethod
    def can_copy(tensor: torch.Tensor) -> bool:
        return tensor.nbytes >= _SMALLEST

    def begin(self, tensors: Sequence[torch.Tensor], buffer: Buffer) -> None:
        """Note what the tensors hold. `finish` makes the copy."""
        self._buffer, self._is_copied, self._step_waits_since = buffer, None, math.inf
        self._is_watching = self._watch.begin()
        self._summed = self._unwatched if self._is_watching else self._everything
        self._checksum = checksum_of(*(memory for _, memory in self._summed))

    def finish(self) -> bool:
        """Copy, and return whether the buffer has the values that `begin` saw."""
        self._copy_once()
        if self._is_watching and self._collapsing.done():
            self._collapsing = in_thread(self._watch.use_huge_pages)
        buffer = self._buffer.mapped()
        copies = (buffer[offset : offset + len(memory)] for offset, memory in self._summed)
        return bool(self._is_copied) and checksum_of(*copies) == self._checksum

    def before_step(self) -> None:
        self._step_waits_since = time.perf_counter()
        self._copy_once()

    def _copy_once(self) -> None:
        with self._lock:
            if self._is_copied is None:
                is_copied = self._write()
                if self._is_watching:
                    is_copied &= self._watch.are_untouched()
                    self._watch.end()
                self._is_copied = is_copied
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


def _may_have_other_writers(tensor: torch.Tensor) -> bool:
    """A GPU's or another process's writes do not show in this process's pages.

    A storage that is not resizable may not be torch's own, as with a mapped file.
    """
    return tensor.is_pinned() or tensor.is_shared() or not tensor.untyped_storage().resizable()
