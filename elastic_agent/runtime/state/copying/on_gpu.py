"""Copies tensors from a GPU on a side stream, and verifies that none changed meanwhile.

Each batch is gathered in a scratch tensor, so thousands of tensors take only a few kernels, and the
script's own copies to the host can pass between two batches. The checksum of a batch is taken
twice: on the script's stream at the commit, and on the side stream from the very bytes that go to
the host. It consists of the sums of the batch's rows and columns, as 32-bit integers. So it shows
any changed value and any swap of two values.

The training thread queues all of this work, since another thread's CUDA calls could end the capture
of a CUDA graph.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from elastic_agent.runtime.snapshots.buffer import Buffer
from elastic_agent.runtime.state.copying.batches import Piece, batches_of
from elastic_agent.runtime.state.devices import reading_events, record_event

# torch hands out streams in turn from one pool for each priority. NCCL uses the pools 0 and -3, and
# FSDP uses -1. A copy on a stream from those pools could wait behind their collectives.
_UNUSED_PRIORITY = -2
_WORD = 4  # bytes
# A batch has 64 MiB. The lengths are odd, because an even number of flipped signs cancels in a sum.
_ROWS, _COLUMNS = 4095, 4097


class GpuCopy:
    """The overlapped copy of one set of tensors, which can be repeated while they stay in place."""

    def __init__(self, tensors: Sequence[tuple[int, torch.Tensor]], device: torch.device) -> None:
        """Each tensor comes with its offset in the buffer."""
        pieces = [(offset, Piece(one.data_ptr(), one.nbytes)) for offset, one in tensors]
        self._device = device
        self._padding = torch.zeros(_COLUMNS, dtype=torch.int32, device=device)
        self._batches = batches_of(pieces, self._padding.data_ptr(), _ROWS * _COLUMNS * _WORD)
        self._pieces = []  # of each batch, padded to whole rows
        for batch in self._batches:
            rest = self._padding[: -(batch.size // _WORD) % _COLUMNS]
            self._pieces.append([*(_words_at(*piece, device) for piece in batch.pieces), rest])
        sizes = [sum(map(len, padded)) for padded in self._pieces]
        scratch = torch.empty(max(sizes), dtype=torch.int32, device=device)
        self._scratch = [scratch[:size] for size in sizes]
        shape = 2, len(sizes), _COLUMNS + max(sizes) // _COLUMNS  # at the commit, and as copied
        self._sums = torch.zeros(shape, dtype=torch.int32, device=device)
        self._sums_on_host = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=True)
        self._end: Any = None  # an event, until the copy is known to have ended
        self._step_is_due: Any = None  # an event before the optimizer's step
        self.step_has_waited = 0.0  # seconds

    @staticmethod
    def can_copy(tensor: torch.Tensor) -> bool:
        return tensor.nbytes > 0 and not (tensor.nbytes % _WORD or tensor.data_ptr() % _WORD)

    def begin(self, tensors: Sequence[torch.Tensor], buffer: Buffer) -> None:
        """Queue the checksums on the current stream, and the copy on the side stream."""
        at_commit, as_copied = self._sums
        for index in range(len(self._batches)):
            self._gather(index, at_commit[index])
        side, memory = _side_stream(self._device), buffer.mapped()
        side.wait_stream(torch.cuda.current_stream(self._device))
        for tensor in tensors:  # The script may free its storage, to offload it.
            tensor.record_stream(side)
        with torch.cuda.stream(side):
            for index, (offset, size, _) in enumerate(self._batches):
                self._gather(index, as_copied[index])
                place = torch.frombuffer(memory[offset : offset + size], dtype=torch.int32)
                place.copy_(self._scratch[index][: len(place)], non_blocking=True)
            self._sums_on_host.copy_(self._sums, non_blocking=True)
            self._end, self._step_is_due = record_event(self._device), None

    def finish(self) -> bool:
        """Wait for the copy, and return whether the buffer has the values that `begin` saw."""
        end = self._end
        with reading_events(self._device):
            end.synchronize()
            self._end, due = None, self._step_is_due
            waited = due.elapsed_time(end) if due is not None and due.query() else 0.0
        self.step_has_waited = max(0.0, waited / 1000)
        return torch.equal(*self._sums_on_host)

    def before_step(self) -> None:
        """Make the current stream wait for the copy. torch waits before it captures a graph."""
        if (end := self._end) is not None and not torch.cuda.is_current_stream_capturing():
            if self._step_is_due is None:
                self._step_is_due = record_event(self._device)
            torch.cuda.current_stream(self._device).wait_event(end)

    def _gather(self, index: int, sums: torch.Tensor) -> None:
        table = torch.cat(self._pieces[index], out=self._scratch[index]).view(-1, _COLUMNS)
        torch.sum(table, 0, dtype=torch.int32, out=sums[:_COLUMNS])
        torch.sum(table, 1, dtype=torch.int32, out=sums[_COLUMNS : _COLUMNS + len(table)])


def _words_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """View memory without owning it."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.int32, device=device).set_(storage)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=_UNUSED_PRIORITY)
