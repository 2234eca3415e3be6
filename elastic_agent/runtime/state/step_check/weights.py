"""Checks that parameters and optimizer state which were finite still are."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from elastic_agent.runtime.checkpoints.tensors import is_dense
from elastic_agent.runtime.state import optimizers, sharding, stateful
from elastic_agent.runtime.state.step_check.readout import Readout

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Up to this many bytes, copying a tensor into a batch is quicker than a call of its own.
_SMALL = 64 << 10
_BATCH = 16 * _SMALL  # bytes; a batch stays in the CPU's cache

# A parameter's id, and "" for the parameter itself or else a key of its optimizer state.
Key = tuple[int, str]


class Worst(IntEnum):
    """The worst value in a tensor."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


class Watched(NamedTuple):
    values: torch.Tensor  # this rank's part
    is_trained: bool  # False for a frozen parameter


class _Seen(NamedTuple):
    optimizer: "weakref.ref[Optimizer]"
    groups: int
    is_watched: bool


class Selection(NamedTuple):
    """What to check in a snapshot."""

    copied: dict[Key, str]  # the names in the snapshot
    live: dict[Key, torch.Tensor]  # those that a `state_dict` has copied again, or left out
    may_be_infinite: set[Key]


class Scan:
    """Finds the worst value of each of the script's own tensors, without waiting for a GPU."""

    def __init__(self, tensors: Mapping[Key, torch.Tensor]) -> None:
        self._found = _scan_on_cpu({key: t.detach() for key, t in tensors.items() if t.is_cpu})
        alike: dict[object, dict[Key, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if not tensor.is_cpu:
                alike[tensor.device, tensor.dtype][key] = tensor.detach()
        self._on_gpus = [key for group in alike.values() for key in group]
        norms = (torch._foreach_norm(list(group.values()), math.inf) for group in alike.values())
        self._peaks = Readout([peak for group in norms for peak in group])

    def result(self, is_cancelled: Callable[[], bool]) -> dict[Key, Worst] | None:
        """Return None if cancelled first. Any thread may call this."""
        if (peaks := self._peaks.wait(is_cancelled)) is None:
            return None
        worst = (_worst_of_number(peak.item()) for peak in peaks)
        return self._found | dict(zip(self._on_gpus, worst, strict=True))


class Weights:
    """The parameters and optimizers that are watched, and what each tensor held when first seen."""

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        self._is_cancelled = is_cancelled
        self.parameters: dict[int, torch.Tensor] = {}  # by id, in the order of the model
        self.modules: list[torch.nn.Module] = []
        self._names: dict[int, str] = {}
        self.changes = 0  # rises whenever more is watched
        self._was_given_any = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: dict[int, _Seen] = {}  # by id, which is quicker than a weak dictionary
        self._allowed: dict[Key, Worst] = {}
        self._first_scans: list[tuple[Scan, set[Key]]] = []  # each with its trained parameters

    def watch(self, objects: Mapping[str, Any]) -> None:
        """Watch the modules and optimizers among `objects`, and the parameters in dicts."""
        for name, obj in objects.items():
            if isinstance(obj, torch.nn.Module):
                self.modules.append(obj)
                self._add((f"{name}.{key}", one) for key, one in obj.named_parameters())
            elif stateful.is_plain_dict(obj):
                tensors = stateful.named_tensors(obj, name)
                self._add((key, one) for key, one in tensors if one.requires_grad and one.is_leaf)
        for optimizer in (obj for obj in objects.values() if isinstance(obj, Optimizer)):
            self._add_optimizer(optimizer)
        self._was_given_any = bool(self.parameters)
        self._scan_new()

    def note_step(self, optimizer: Optimizer) -> bool:
        """Call this before any optimizer steps. Return whether that optimizer is watched.

        An optimizer that trains none of the given parameters is not part of the state.
        """
        seen = self._seen.get(id(optimizer))
        if seen and seen.optimizer() is optimizer and seen.groups == len(optimizer.param_groups):
            return seen.is_watched
        trained = map(id, optimizers.parameters_of(optimizer))
        is_watched = not self._was_given_any or not self.parameters.keys().isdisjoint(trained)
        if is_watched:
            self._add_optimizer(optimizer)
            self._scan_new()
        seen = _Seen(weakref.ref(optimizer), len(optimizer.param_groups), is_watched)
        self._seen[id(optimizer)] = seen
        return is_watched

    def tensors(self) -> dict[Key, Watched]:
        found = {(key, ""): (one, one.requires_grad) for key, one in self.parameters.items()}
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                for name, tensor in stateful.named_tensors(state):
                    found[id(parameter), name or "state"] = tensor, True
        local = ((key, _floats_of(one), is_trained) for key, (one, is_trained) in found.items())
        return {key: Watched(v, is_trained) for key, v, is_trained in local if v is not None}

    def inspect_now(self) -> str | None:
        """Name what has turned non-finite. Return "" if nothing has, or None if cancelled."""
        watched = self.tensors()
        scan = Scan({key: one.values for key, one in watched.items()})
        return self._problem(scan.result(self._is_cancelled), _may_be_infinite(watched))

    def select(self, name_of: Callable[[torch.Tensor], str | None]) -> Selection:
        """`name_of` returns a tensor's name in a snapshot, if the snapshot has that tensor."""
        watched, copied, live = self.tensors(), {}, {}
        for key, (values, is_trained) in watched.items():
            if name := name_of(values):
                copied[key] = name
            elif is_trained:
                live[key] = values
        return Selection(copied, live, _may_be_infinite(watched))

    def inspect_snapshot(
        self, selection: Selection, copy_of: Callable[[str], torch.Tensor]
    ) -> Callable[[], str | None]:
        """Return `inspect_now` for another thread to call, once the snapshot is on the host."""
        scan = Scan(selection.live) if selection.live else None

        def complete() -> str | None:
            if (found := scan.result(self._is_cancelled) if scan else {}) is not None:
                found |= _scan_on_cpu({key: copy_of(n) for key, n in selection.copied.items()})
            return self._problem(found, selection.may_be_infinite)

        return complete

    def _problem(self, found: Mapping[Key, Worst] | None, may_be_infinite: set[Key]) -> str | None:
        if found is None or not self.settle(wait=True):
            return None
        for key, worst in found.items():
            if worst is Worst.FINITE:
                continue
            least = Worst.INFINITE if key in may_be_infinite else Worst.FINITE
            if worst > max(least, self._allowed.get(key, least)):
                return f"{self._name(key)} {'has NaN' if worst is Worst.NAN else 'is infinite'}"
        return ""

    def settle(self, *, wait: bool) -> bool:
        """Read the scans of newly watched tensors. Return whether all are read."""
        for first in list(self._first_scans):
            if (found := first[0].result(self._is_cancelled if wait else lambda: True)) is None:
                return False
            # A few NaNs may be unused values. But a model that is mostly NaN has been restored from
            # a bad checkpoint.
            if 2 * sum(found[key] is Worst.NAN for key in first[1]) <= len(first[1]):
                self._allowed.update(found)
            self._first_scans = [other for other in self._first_scans if other is not first]
        return True

    def finite_at_first(self) -> list[torch.Tensor]:
        """Return the trained parameters that must stay finite. Call `settle` first."""
        return [
            one
            for key, one in self.parameters.items()
            if one.requires_grad
            and not self._allowed.get((key, ""))
            and _floats_of(one) is not None
        ]

    def _add(self, named: Iterator[tuple[str, torch.Tensor]]) -> None:
        for name, parameter in named:
            self.parameters.setdefault(id(parameter), parameter)
            self._names.setdefault(id(parameter), name)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        numbered = enumerate(optimizers.parameters_of(optimizer))
        self._add((f"parameter {n} of {type(optimizer).__name__}", one) for n, one in numbered)

    def _scan_new(self) -> None:
        self.changes += 1
        new = {key: one for key, one in self.tensors().items() if key not in self._allowed}
        self._allowed.update(dict.fromkeys(new, Worst.FINITE))
        trained = {key for key, one in new.items() if one.is_trained and not key[1]}
        scan = Scan({key: one.values for key, one in new.items()})
        self._first_scans = [*self._first_scans, (scan, trained)]

    def _name(self, key: Key) -> str:
        name = self._names.get(key[0], "a parameter")
        return f"the optimizer's {key[1]} for {name}" if key[1] else name


def _may_be_infinite(watched: Mapping[Key, Watched]) -> set[Key]:
    """A script may fill a frozen parameter with a mask, and an optimizer may note a best loss."""
    return {
        key
        for key, (values, is_trained) in watched.items()
        if not is_trained or (key[1] and values.numel() == 1)
    }


def _floats_of(tensor: Any) -> torch.Tensor | None:
    """Return this rank's values, or None if they are of a kind that cannot be checked."""
    local = sharding.local_of(tensor)
    if not (is_dense(local) and (local.is_cpu or local.is_cuda) and local.numel()):
        return None
    if local.is_complex():
        return torch.view_as_real(local.detach())
    return local if local.dtype in _FLOATS else None


def _worst_of_number(number: float) -> Worst:
    if math.isnan(number):
        return Worst.NAN
    return Worst.INFINITE if math.isinf(number) else Worst.FINITE


def _scan_on_cpu(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, Worst]:
    """Small tensors are summed in batches, as each call into torch has to take the GIL again.

    A sum is the fastest pass, and is finite only if every value is. But it can overflow.
    """
    found = dict.fromkeys(tensors, Worst.FINITE)
    for batch in _batches(tensors):
        parts = list(batch.values())
        values = torch._C._nn.flatten_dense_tensors(parts) if len(parts) > 1 else parts[0]
        if not math.isfinite(values.sum()):
            for key, tensor in batch.items():
                found[key] = max(_worst_of_number(float(end)) for end in torch.aminmax(tensor))
    return found


def _batches(tensors: Mapping[Key, torch.Tensor]) -> Iterator[dict[Key, torch.Tensor]]:
    """Yield each large tensor by itself, and the small ones in batches of one dtype."""
    batches: dict[torch.dtype, dict[Key, torch.Tensor]] = defaultdict(dict)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for key, tensor in tensors.items():
        dtype, size = tensor.dtype, tensor.nbytes
        if size > _SMALL:
            yield {key: tensor}
            continue
        batches[dtype][key] = tensor
        sizes[dtype] += size
        if sizes[dtype] >= _BATCH:
            del sizes[dtype]
            yield batches.pop(dtype)
    yield from batches.values()
