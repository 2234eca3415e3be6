"""Copies the script's objects into a buffer: their tensors as they are, and the rest pickled."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.outline import SKELETON
from elastic_agent.runtime.checkpoints.tensors import as_tensor, entry_of
from elastic_agent.runtime.snapshots.buffer import Entry, Layout
from elastic_agent.runtime.state import objects
from elastic_agent.runtime.state.devices import copy_to_host


class Draft:
    """A snapshot in the making. The rank's own GPU must be current, as its generator is taken."""

    def __init__(self, things: Mapping[str, Any], starts: dict[object, list[int]]) -> None:
        """`starts` remembers where shards start, from one draft to the next of the same round."""
        state = {name: objects.state_of(thing) for name, thing in things.items()}
        self._names = {id(tensor): name for name, tensor in objects.named_tensors(state)}
        self._starts = starts
        self._tensors: dict[str, torch.Tensor] = {}
        self._entries: dict[str, Entry] = {}
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.take = self._take
        pickler.dump((state, objects.generators()))
        del pickler.take
        self._add(SKELETON, torch.frombuffer(file.getbuffer(), dtype=torch.uint8))
        self.layout = Layout(self._entries)
        self._clones: list[tuple[torch.Tensor, torch.Tensor]] = []  # each after its place
        self._events: dict[torch.device, tuple[Any, Any]] = {}  # before the copies, and after

    @property
    def is_on_a_gpu(self) -> bool:
        return bool(self._events)

    def copy(self, places: Mapping[str, memoryview], *, by_way_of_clones: bool) -> None:
        """Begin to copy the tensors, without waiting for a GPU. The script may then change them.

        A copy to the host holds up the GPU's next kernels. A clone takes it no time to speak of,
        but takes its memory until `finish` has moved the clone to the host.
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
        self._tensors.clear()

    def finish(self) -> float:
        """Wait until all the GPU's work behind the snapshot has ended. Any thread may call this.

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

    def _take(self, thing: Any) -> object:
        """Return what the pickle has in place of a tensor, or None if it is to pickle `thing`."""
        if not isinstance(thing, torch.Tensor) or thing.layout != torch.strided:
            return None
        sharding = objects.sharding_of(thing)
        if not sharding and type(thing) not in (torch.Tensor, torch.nn.Parameter):
            # A tensor subclass pickles itself, and its inner tensors come here one by one.
            return None
        name = self._names.get(id(thing), "tensor")
        name = f"{name}#{len(self._tensors)}" if name in self._tensors or name == SKELETON else name
        if sharding:
            self._add_shard(name, thing)
        else:
            self._add(name, thing.detach())
        return name, self._tensors[name].device.type, sharding

    def _add(self, name: str, tensor: torch.Tensor) -> None:
        self._tensors[name], self._entries[name] = tensor, entry_of(tensor)

    def _add_shard(self, name: str, whole: Any) -> None:
        key = id(whole.device_mesh), whole.placements, whole.shape
        if key not in self._starts:
            self._starts[key], _ = objects.shard_of(
                whole.shape, whole.device_mesh, whole.placements
            )
        self._add(name, whole.to_local().detach())
        entry = self._entries[name]
        self._entries[name] = entry._replace(whole=list(whole.shape), start=self._starts[key])


class _Pickler(pickle.Pickler):
    take: Any

    def persistent_id(self, thing: object) -> object:
        return self.take(thing)


def _record_event(device: torch.device) -> Any:
    # A thread that waits for a blocking event sleeps, where it would otherwise spin.
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    return torch.cuda.current_stream(device).record_event(event)
