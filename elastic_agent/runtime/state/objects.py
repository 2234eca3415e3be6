"""The things that `restore` takes, and the global random generators."""

import importlib
import random
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch


def check(name: str, thing: object) -> None:
    if is_plain_dict(thing):
        assert isinstance(thing, Mapping)
        for key, value in thing.items():
            if _is_stateful(value):
                raise TypeError(
                    f"restore({name}=...) would replace {name}[{key!r}] with a copy. "
                    "Give it to restore() under a name of its own."
                )
    elif not _is_stateful(thing):
        raise TypeError(
            f"restore({name}=...) needs state_dict() and load_state_dict(). "
            "Put a number or the like into a dict, and give that."
        )


def is_plain_dict(thing: object) -> bool:
    return isinstance(thing, MutableMapping) and not _is_stateful(thing)


def state_of(thing: Any) -> Any:
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    return dict(thing) if is_plain_dict(thing) else thing.state_dict()


def set_state(thing: Any, state: Any) -> None:
    if isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif is_plain_dict(thing):
        thing.clear()
        thing.update(state)
    else:
        thing.load_state_dict(state)


def named_tensors(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield path.removeprefix("."), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from named_tensors(item, f"{path}.{key}")


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def describe(mesh: Any) -> object:
    return mesh.device_type, mesh.mesh_dim_names, tuple(mesh.shape)


def sharding_of(tensor: Any) -> tuple[Any, ...] | None:
    """What a snapshot notes of a DTensor. Its mesh itself has the round's process groups."""
    if not is_dtensor(tensor):
        return None
    return describe(tensor.device_mesh), tensor.placements, tuple(tensor.shape), tensor.stride()


def shard_of(shape: Any, mesh: Any, placements: Any) -> tuple[list[int], list[int]]:
    """Return where this rank's shard of such a tensor starts, and its shape."""
    utils = importlib.import_module("torch.distributed.tensor._utils")
    local_shape, start = utils.compute_local_shape_and_global_offset(shape, mesh, placements)
    return list(start), list(local_shape)


def generators() -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state()
    return states


def set_generators(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"])
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])


def _is_stateful(thing: object) -> bool:
    methods = ("state_dict", "load_state_dict")
    return isinstance(thing, torch.Generator) or all(hasattr(thing, name) for name in methods)
