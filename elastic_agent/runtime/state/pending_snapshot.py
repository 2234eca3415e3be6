"""Copies a snapshot's tensors into a buffer, without waiting for a GPU."""

from collections.abc import Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.tensors import as_tensor
from elastic_agent.runtime.snapshots.buffer import Layout
from elastic_agent.runtime.state.devices import copy_to_host
from elastic_agent.runtime.state.packing import Packed


class PendingSnapshot:
    def __init__(self, packed: Packed) -> None:
        self._tensors, self._entries = packed.tensors, packed.entries
        self.layout = Layout(self._entries)
        self._clones: list[tuple[torch.Tensor, torch.Tensor]] = []  # (destination, clone)
        self._events: dict[torch.device, tuple[Any, Any]] = {}  # before the copies, and after

    @property
    def is_on_a_gpu(self) -> bool:
        return bool(self._events)

    def copy(self, places: Mapping[str, memoryview], *, by_way_of_clones: bool) -> None:
        """Begin to copy the tensors, without waiting for a GPU. The script may then change them.

        A direct copy to the host holds up the GPU's next kernels. A clone on the GPU takes almost
        no time, but takes GPU memory until `finish` has moved it to the host.
        """
        devices = {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}
        before = {device: _record_event(device) for device in devices}
        for name, tensor in self._tensors.items():
            place = as_tensor(self._entries[name], places[name])
            if tensor.is_cuda and by_way_of_clones:
                self._clones.append((place, tensor.clone(memory_format=torch.contiguous_format)))
            else:
                place.copy_(tensor, non_blocking=tensor.is_cuda)
        self._events = {device: (before[device], _record_event(device)) for device in devices}
        self._tensors = {}  # Do not clear the dict, which the step check still reads.

    def finish(self) -> float:
        """Wait until the snapshot is in host memory. Any thread may call this.

        Return the seconds for which the copies held the GPU up.
        """
        seconds = 0.0
        for device, (before, after) in self._events.items():
            with torch.cuda.device(device):
                after.synchronize()
                seconds += before.elapsed_time(after) / 1000
        while self._clones:
            copy_to_host(*self._clones.pop())
        return seconds


def _record_event(device: torch.device) -> Any:
    # A thread that waits for a blocking event sleeps, where it would otherwise spin.
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    return torch.cuda.current_stream(device).record_event(event)
