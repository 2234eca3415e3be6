"""The kinds of objects that `restore` takes: how to unwrap each, and get and set its state."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch

from elastic_agent.runtime.state import data_loaders

SCALARS = frozenset((int, float, str, bool, type(None)))
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def check(name: str, obj: object) -> None:
    if is_plain_dict(obj):
        assert isinstance(obj, Mapping)
        for key, value in obj.items():
            if is_stateful(value):
                raise TypeError(
                    f"restore({name}=...) would save all of {name}[{key!r}], and not just its "
                    "state. Give it to restore() under a name of its own."
                )
    elif not is_stateful(obj):
        raise TypeError(
            f"restore({name}=...) needs state_dict() and load_state_dict(). "
            "Put a number or the like into a dict, and give that."
        )


def is_stateful(obj: object) -> bool:
    methods = ("state_dict", "load_state_dict")
    return isinstance(obj, torch.Generator) or all(hasattr(obj, name) for name in methods)


def is_plain_dict(obj: object) -> bool:
    return isinstance(obj, MutableMapping) and not is_stateful(obj)


def modules_among(objects: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    return {name: obj for name, obj in objects.items() if isinstance(obj, torch.nn.Module)}


def state_of(obj: Any) -> Any:
    if isinstance(obj, torch.Generator):
        return obj.get_state()
    if is_plain_dict(obj):
        return dict(obj)
    with data_loaders.not_started_by_state_dict():
        return obj.state_dict()


def set_state(obj: Any, state: Any) -> None:
    if isinstance(obj, torch.Generator):
        obj.set_state(state)
    elif is_plain_dict(obj):
        obj.clear()
        obj.update(state)
    else:
        obj.load_state_dict(state)


def named_tensors(value: object, path: str = "") -> list[tuple[str, Any]]:
    """Return the tensors in nested mappings, lists and tuples, each with its dotted path."""
    if isinstance(value, torch.Tensor):
        return [(path.removeprefix("."), value)]
    found: list[tuple[str, Any]] = []
    _find_tensors(value, f"{path}.".removeprefix("."), found)
    return found


def _find_tensors(value: object, prefix: str, found: list[tuple[str, Any]]) -> None:
    items: Iterable[tuple[object, object]]
    if isinstance(value, (dict, Mapping)):  # The test for a dict is much the quicker.
        items = value.items()
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    else:
        return
    for key, item in items:
        if type(item) in SCALARS:
            continue
        if isinstance(item, torch.Tensor):
            found.append((f"{prefix}{key}", item))
        else:
            _find_tensors(item, f"{prefix}{key}.", found)


def unwrapped(obj: Any) -> Any:
    """See through a wrapper of Accelerate or Lightning Fabric, to the object with the state."""
    classes = {(kind.__module__, kind.__name__) for kind in type(obj).__mro__}

    def is_a(name: str, *modules: str) -> bool:
        return any((module, name) in classes for module in modules)

    if is_a("AcceleratedOptimizer", "accelerate.optimizer") or is_a("_FabricOptimizer", *_FABRIC):
        inner = obj.optimizer
        # DeepSpeed's optimizer and ZeRO's have their state gathered by the wrapper.
        return inner if type(inner).state_dict is torch.optim.Optimizer.state_dict else obj
    if is_a("DataLoaderAdapter", "accelerate.data_loader"):
        _require_state(obj.base_dataloader, "DataLoaderConfiguration(use_stateful_dataloader=True)")
        return _AccelerateLoader(obj)
    if is_a("_FabricDataLoader", *_FABRIC):
        _require_state(obj._dataloader, "torchdata's StatefulDataLoader")
        return _FabricLoader(obj)
    return obj


def is_loader(obj: object) -> bool:
    return isinstance(obj, torch.utils.data.DataLoader | _AccelerateLoader | _FabricLoader)


def _require_state(loader: object, remedy: str) -> None:
    if not hasattr(loader, "state_dict"):
        raise TypeError(f"restore() was given a data loader that has no state. Use {remedy}.")


class _AccelerateLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)
        # Until its next batch, the wrapper would go on giving the state that it was made with.
        self._loader.dl_state_dict = state


class _FabricLoader:
    """Fabric's wrapper has no state, though it counts the epochs for the sampler."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._loader = wrapper, wrapper._dataloader
        self._resumed_epoch: int | None = None

    def state_dict(self) -> dict[str, Any]:
        begun = self._wrapper._num_iter_calls
        epoch = begun if begun == self._resumed_epoch else max(begun - 1, 0)
        return {"epoch": epoch, "loader": self._loader.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state["loader"])
        # A loader that has been run to its end begins the next epoch with its next iterator.
        is_finished = bool(state["loader"].get("_iterator_finished"))
        self._wrapper._num_iter_calls = state["epoch"] + is_finished
        self._resumed_epoch = None if is_finished else state["epoch"]
