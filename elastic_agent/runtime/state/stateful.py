"""The things that `restore` takes: how to get the state of each kind, and how to set it."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from elastic_agent.runtime.state import data_loaders


def check(name: str, thing: object) -> None:
    if is_plain_dict(thing):
        assert isinstance(thing, Mapping)
        for key, value in thing.items():
            if is_stateful(value):
                raise TypeError(
                    f"restore({name}=...) would save all of {name}[{key!r}], and not just its "
                    "state. Give it to restore() under a name of its own."
                )
    elif not is_stateful(thing):
        raise TypeError(
            f"restore({name}=...) needs state_dict() and load_state_dict(). "
            "Put a number or the like into a dict, and give that."
        )


def is_stateful(thing: object) -> bool:
    methods = ("state_dict", "load_state_dict")
    return isinstance(thing, torch.Generator) or all(hasattr(thing, name) for name in methods)


def is_plain_dict(thing: object) -> bool:
    return isinstance(thing, MutableMapping) and not is_stateful(thing)


def modules_among(things: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    return {name: thing for name, thing in things.items() if isinstance(thing, torch.nn.Module)}


def state_of(thing: Any) -> Any:
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if is_plain_dict(thing):
        return dict(thing)
    with data_loaders.not_started_by_state_dict():
        return thing.state_dict()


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
