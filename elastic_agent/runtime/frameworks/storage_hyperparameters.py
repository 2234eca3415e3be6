"""Finds the optimizers' settings among the flat keys of a `torch.distributed.checkpoint`."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element

from elastic_agent.runtime.state.hyperparameters import Hyperparameters, base_values

_SETTING = re.compile(r"(?P<group>(.*\.)?param_groups\..+)\.(?P<key>[^.]+)")


def settings_among(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return copies, as a load fills a tensor in place."""
    names = (name for name in flat if "param_groups." in name or name.endswith("base_lrs"))
    return {name: copy.deepcopy(flat[name]) for name in names}


def groups_among(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        if "param_groups." in name and (match := _SETTING.fullmatch(name)):
            groups.setdefault(match["group"], {})[match["key"]] = value
    return groups


def note_save(hyperparameters: Hyperparameters, flat: Mapping[str, Any]) -> None:
    """A new run shows its optimizer only when it saves. A value that changes is no base value."""
    present = base_values(groups_among(flat))
    hyperparameters.values = {
        name: {key: old for key, old in values.items() if present.get(name, {}).get(key) == old}
        for name, values in (hyperparameters.values or present).items()
    }


def settle(
    hyperparameters: Hyperparameters,
    record: Mapping[str, Any] | None,
    launched: Mapping[str, Any],
    state: dict[str, Any],
) -> None:
    """`launched` are the settings from before the load, and `state` the script's own after it."""
    flat, paths = flatten_state_dict(state)
    hyperparameters.values = base_values(groups_among(launched))
    if hyperparameters.settle_groups(record, groups := groups_among(flat)):
        values = {f"{name}.{key}": v for name, group in groups.items() for key, v in group.items()}
        values |= {name: rates for name, rates in launched.items() if name.endswith("base_lrs")}
        for name in values.keys() & paths.keys():
            set_element(state, paths[name], values[name])
