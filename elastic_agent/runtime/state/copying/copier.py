"""Decides which tensors are copied at once and which beside the next step, and reuses that plan."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from elastic_agent.runtime.checkpoints.tensors import as_tensor, is_dense
from elastic_agent.runtime.snapshots.buffer import Buffer, Layout
from elastic_agent.runtime.state import optimizer_steps, optimizers, sharding, stateful
from elastic_agent.runtime.state.copying.on_gpu import GpuCopy
from elastic_agent.runtime.state.copying.on_host import HostCopy
from elastic_agent.runtime.state.devices import reading_events, record_event
from elastic_agent.runtime.state.packing import Packed

OverlappedCopy = HostCopy | GpuCopy


class Copied(NamedTuple):
    is_intact: bool  # False if the script has changed a tensor before it was copied
    seconds: float  # for which the copy has held up a GPU or an optimizer's step


class PendingCopy:
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        overlapped: Collection[OverlappedCopy],
        events: Mapping[torch.device, tuple[Any, Any]],
    ) -> None:
        """`events` are from before and after the work on each GPU's current stream."""
        self._overlapped, self._events = overlapped, events
        self._tensors = tensors  # These keep the memory that is being copied.
        self.is_done = not (overlapped or events)

    def finish(self) -> Copied:
        """Wait until the snapshot is in the buffer. Call this once, from any thread."""
        are_intact = [copy.finish() for copy in self._overlapped]
        seconds = sum(copy.step_has_waited for copy in self._overlapped)
        for device, (before, after) in self._events.items():
            with reading_events(device):
                after.synchronize()
                seconds += before.elapsed_time(after) / 1000
        self._tensors = {}
        return Copied(all(are_intact), seconds)


class CopyPlan:
    """Where each tensor goes in a buffer. The overlapped ones of each device lie side by side."""

    @torch.inference_mode(False)  # Tensors from that mode could not be written outside it.
    def __init__(self, packed: Packed, steady: Collection[int]) -> None:
        """`steady` are the addresses of the tensors that only an optimizer's step should change."""
        self._entries, tensors = packed.entries, packed.tensors
        by_device: dict[torch.device, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            if steady and tensor.data_ptr() in steady and _can_overlap(tensor):
                by_device[tensor.device].append(name)
        self._overlapped = [name for names in by_device.values() for name in names]
        self._addresses = [tensors[name].data_ptr() for name in self._overlapped]
        overlapped = set(self._overlapped)
        self._others = [name for name in tensors if name not in overlapped]
        self.layout = Layout({n: self._entries[n] for n in (*self._others, *self._overlapped)})
        self._copies: dict[OverlappedCopy, list[str]] = {}
        for device, names in sorted(by_device.items(), key=lambda pair: pair[0].type):
            placed = [(self.layout.offset_of(name), tensors[name]) for name in names]
            copy = HostCopy(placed) if device.type == "cpu" else GpuCopy(placed, device)
            self._copies[copy] = names
        self._gpus = {device for device in by_device if device.type == "cuda"}
        self._places: dict[Buffer, tuple[memoryview, dict[str, torch.Tensor]]] = {}

    def fits(self, packed: Packed) -> bool:
        if packed.entries != self._entries:
            return False
        overlapped = [packed.tensors[name] for name in self._overlapped]
        addresses = list(map(torch.Tensor.data_ptr, overlapped))
        return addresses == self._addresses and all(map(torch.Tensor.is_contiguous, overlapped))

    def places_in(self, buffer: Buffer) -> dict[str, torch.Tensor]:
        """Return a view of each tensor's place."""
        memory = buffer.mapped()
        if buffer not in self._places or self._places[buffer][0] is not memory:
            views = self.layout.views(memory).items()
            with torch.inference_mode(False):
                places = {name: as_tensor(self._entries[name], view) for name, view in views}
            self._places[buffer] = memory, places
        return self._places[buffer][1]

    def begin(self, packed: Packed, buffer: Buffer, *, overlaps: bool) -> PendingCopy:
        """Begin to copy, without waiting for a GPU. This discards the buffer's snapshot."""
        buffer.begin(self.layout)
        tensors, places = packed.tensors, self.places_in(buffer)
        on_host: list[str] = []
        on_gpus: list[str] = []
        for name in self._others if overlaps else tensors:
            (on_host if tensors[name].is_cpu else on_gpus).append(name)
        gpus = self._gpus | {tensors[name].device for name in on_gpus if tensors[name].is_cuda}
        before = {device: record_event(device) for device in gpus}
        for name in on_gpus:
            places[name].copy_(tensors[name], non_blocking=tensors[name].is_cuda)
        torch._foreach_copy_([places[n] for n in on_host], [tensors[n] for n in on_host])
        copies = self._copies if overlaps else {}
        for copy, names in copies.items():
            copy.begin([tensors[name] for name in names], buffer)
        events = {device: (before[device], record_event(device)) for device in gpus}
        return PendingCopy(tensors, copies, events)

    def before_step(self) -> None:
        for copy in self._copies:
            copy.before_step()


class Copier:
    """Call the methods from the training thread, once the previous copy has finished."""

    def __init__(self, *, may_overlap: bool) -> None:
        self._may_overlap = may_overlap
        self._plan: CopyPlan | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that the plan is for
        self.note_commit()

    def note_commit(self) -> None:
        """Call this at the end of every commit, whether or not it has taken a snapshot."""
        self._last_commit = optimizer_steps.mark() if self._may_overlap else 0

    def plan(self, packed: Packed, objects: Mapping[str, Any]) -> CopyPlan:
        new = [one for one in self._just_stepped() if one not in self._optimizers]
        has_stopped = self._optimizers and not self._may_overlap
        if new or has_stopped or not (self._plan and self._plan.fits(packed)):
            self.close()  # The old plan's scratch memory is freed first.
            self._optimizers = weakref.WeakSet(() if has_stopped else (*self._optimizers, *new))
            steady = _steady_addresses(self._optimizers, objects)
            try:
                self._plan = CopyPlan(packed, steady)
            except torch.OutOfMemoryError:
                self._plan = CopyPlan(packed, ())
        return self._plan

    def begin(self, packed: Packed, buffer: Buffer, *, may_be_lost: bool) -> PendingCopy:
        """Copy by the last `plan`. Unless the snapshot `may_be_lost`, nothing is overlapped.

        Nothing is overlapped after a compiled or captured step either, as that runs no hook.
        """
        assert self._plan
        overlaps = may_be_lost and bool(self._just_stepped())
        pending = self._plan.begin(packed, buffer, overlaps=overlaps)
        optimizer_steps.run_before_steps(self._plan.before_step if overlaps else None)
        return pending

    def stop_overlapping(self) -> None:
        """Any thread may call this."""
        self._may_overlap = False

    def close(self) -> None:
        optimizer_steps.run_before_steps(None)
        self._plan = None

    def _just_stepped(self) -> list[Optimizer]:
        stepped = optimizer_steps.stepped_since(self._last_commit) if self._may_overlap else []
        return [one for one in stepped if not optimizer_steps.was_captured(one)]


def _can_overlap(tensor: torch.Tensor) -> bool:
    if not tensor.is_contiguous():
        return False
    if tensor.is_cpu:
        return HostCopy.can_copy(tensor)
    return tensor.is_cuda and GpuCopy.can_copy(tensor)


def _steady_addresses(stepped: Collection[Optimizer], objects: Mapping[str, Any]) -> set[int]:
    """Return where the optimizers' parameters and state are, and the modules' frozen parameters."""

    def tensors() -> Iterator[torch.Tensor]:
        for optimizer in stepped:
            yield from optimizers.parameters_of(optimizer)
            yield from (one for _, one in stateful.named_tensors(list(optimizer.state.values())))
        for module in stateful.modules_among(objects).values() if stepped else ():
            yield from (one for one in module.parameters() if not one.requires_grad)

    return {local.data_ptr() for local in map(sharding.local_of, tensors()) if is_dense(local)}
