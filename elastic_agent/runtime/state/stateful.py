"""The things that `restore` takes: how to get the state of each kind, and how to set it."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from elastic_agent.runtime.state import data_loaders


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


def named_tensors(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield path.removeprefix("."), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from named_tensors(item, f"{path}.{key}")
