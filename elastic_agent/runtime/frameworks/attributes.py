"""State that a script keeps in ordinary attributes, which frameworks do not checkpoint."""

import copy
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.tensors import is_dense

Attributes = dict[str, dict[str, Any]]  # by owner, then by the attribute's name

_DATA = frozenset((int, float, torch.Tensor, list, tuple, deque, dict, defaultdict))
_SCALARS = (int, float, bool, type(None))
_COMPARED_ITEMS = 64  # items that are sampled to detect a change in a container
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_CLOCKS = (time.monotonic, time.time)


class _NotData(Exception):
    pass


class ChangedAttributes:
    """Saves attributes (numbers, tensors, containers of them) that change after construction.

    Examples are a step counter, or a list of losses to average at the end of the epoch. Flags and
    strings are skipped, as they often guard a lazily built object that cannot be saved. Timestamps
    are skipped, as they mean nothing on another node.
    """

    def __init__(
        self,
        owners: Mapping[str, object],
        *,
        always: Collection[tuple[str, str]] = (),
        only_numbers: Collection[str] = (),
        with_strings: bool = False,
    ) -> None:
        """
        Args:
            always: The owner and name of each attribute that counts as changed from the start.
            only_numbers: The owners whose tensors and containers are left out.
            with_strings: Whether to include containers that hold strings.
        """
        self._owners, self._changed, self._only_numbers = owners, set(always), only_numbers
        self._scalars = (*_SCALARS, str) if with_strings else _SCALARS
        self._began = [clock() for clock in _CLOCKS]
        self._initial = self._current()  # Holding the values keeps their ids from being reused.
        self._signatures = {key: _signature(value) for key, value in self._initial.items()}

    def changed(self) -> set[tuple[str, str]]:
        for key, value in self._current().items():
            if key not in self._changed and _signature(value) != self._signatures.get(key):
                self._changed.add(key)
        return set(self._changed)

    def state_dict(self, keys: Collection[tuple[str, str]] | None = None) -> Attributes:
        """Return `keys`, or by default what has changed. Containers are copied, but not tensors."""
        state: Attributes = {}
        present = self._current()
        for key in sorted(present.keys() & (self.changed() if keys is None else keys)):
            if self._is_timestamp(present[key]):
                continue
            try:
                value = self._copy(present[key], self._initial.get(key))
            except _NotData:
                continue
            state.setdefault(key[0], {})[key[1]] = value
        return state

    def load_state_dict(self, state: Attributes) -> None:
        for owner_name, name in keys_of(state):
            if (owner := self._owners.get(owner_name)) is not None:
                attributes = vars(owner)
                attributes[name] = _filled(attributes.get(name), state[owner_name][name])
                self._changed.add((owner_name, name))

    def _current(self) -> dict[tuple[str, str], Any]:
        present = {}
        for owner_name, owner in self._owners.items():
            kinds = (int, float) if owner_name in self._only_numbers else _DATA
            for name, value in getattr(owner, "__dict__", {}).items():
                if type(value) in kinds and name not in _MODULE_INTERNALS:
                    present[owner_name, name] = value
        return present

    def _is_timestamp(self, value: object) -> bool:
        return isinstance(value, float) and any(
            began <= value <= clock() for began, clock in zip(self._began, _CLOCKS, strict=True)
        )

    def _copy(self, value: Any, initial: Any) -> Any:
        kind = type(value)
        if kind in self._scalars:
            return value
        if isinstance(value, float):  # NumPy's float64 is a subclass.
            return float(value)
        if kind is torch.Tensor and is_dense(value):
            return value.detach()
        if kind in (deque, defaultdict) and type(initial) is not kind:
            raise _NotData  # A restarted script would have no such container to fill.
        if kind in (list, tuple, deque):
            items = [self._copy(item, None) for item in value]
            return tuple(items) if kind is tuple else items
        if kind in (dict, defaultdict) and all(type(key) in (str, int) for key in value):
            inner = initial if isinstance(initial, dict) else {}
            return {key: self._copy(item, inner.get(key)) for key, item in value.items()}
        raise _NotData


def by_name(callbacks: Iterable[object]) -> dict[str, Any]:
    """Key each callback by its class and its index, which are the same after a restart."""
    return {f"{type(callback).__name__}.{n}": callback for n, callback in enumerate(callbacks)}


def keys_of(state: Attributes) -> list[tuple[str, str]]:
    return [(owner, name) for owner, attributes in state.items() for name in attributes]


def _signature(value: Any) -> object:
    """Return a cheap fingerprint that changes when the value does."""
    if isinstance(value, torch.Tensor):
        return id(value), None if value.is_inference() else value._version
    if isinstance(value, dict):
        return len(value), _signature(list(value.values())) if len(value) <= _COMPARED_ITEMS else 0
    if isinstance(value, list | tuple | deque):
        places = range(0, len(value), len(value) // _COMPARED_ITEMS + 1)
        return len(value), [_signature(value[place]) for place in places]
    return value if isinstance(value, int | float | str) else None


def _filled(present: Any, saved: Any) -> Any:
    """Return the attribute's new value. A container is filled in place, as it may be shared."""
    if isinstance(present, list | deque) and isinstance(saved, list):
        present.clear()
        present.extend(saved)
        return present
    if isinstance(present, dict) and isinstance(saved, dict):
        items = {key: _filled(present.get(key), item) for key, item in saved.items()}
        present.clear()
        present.update(items)
        return present
    return copy.copy(saved) if isinstance(saved, list | dict) else saved


class ModuleSettings:
    """Saves the flags and dropout rates that callbacks change, as when they unfreeze a backbone."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._targets: dict[str, tuple[object, str]] = {
            f"{path}.requires_grad": (parameter, "requires_grad")
            for path, parameter in model.named_parameters()
        }
        for path, module in model.named_modules():
            rate = ["p"] if "Dropout" in type(module).__name__ else []
            for name in ("training", "track_running_stats", *rate):
                if type(vars(module).get(name)) in (bool, float):
                    self._targets[f"{path}.{name}"] = module, name
        self._initial = self._read()

    def state_dict(self, modes: Mapping[str, bool] | None = None) -> dict[str, Any]:
        """Return only the changed settings, so that a new launch can choose the others itself.

        Args:
            modes: The `training` flags by module, if an evaluation has changed them for a while.
        """
        values = self._read() | {f"{path}.training": on for path, on in (modes or {}).items()}
        return {key: value for key, value in values.items() if value != self._initial.get(key)}

    def load_state_dict(self, changed: Mapping[str, Any]) -> None:
        for key, (owner, name) in self._targets.items():
            if getattr(owner, name) != (value := changed.get(key, self._initial[key])):
                setattr(owner, name, value)

    def _read(self) -> dict[str, Any]:
        return {key: getattr(owner, name) for key, (owner, name) in self._targets.items()}
