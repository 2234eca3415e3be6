"""Compares the optimizers' settings in this launch with those in the saved run's launch.

Loading an optimizer's state overwrites its learning rate. Without this check, a launch with a new
rate would silently train at the old one.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch

from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.run import is_this_run, run_id

Choice = Literal["new", "saved"] | None
Groups = Mapping[str, dict[str, Any]]  # parameter groups, each under a name for messages
Values = dict[str, dict[str, Any]]  # parameter groups with only their `base_values`

# These keys of a parameter group choose how a step is computed, and not what it computes.
_IMPLEMENTATION_KEYS = {"foreach", "fused", "capturable", "differentiable"}
_IGNORED = {"params", "param_names", "initial_lr", *_IMPLEMENTATION_KEYS}
_MOST_SHOWN = 4


class Difference(NamedTuple):
    group: str
    key: str
    saved: Any
    new: Any


class Hyperparameters:
    def __init__(self, choice: Choice, *, is_update: bool) -> None:
        self._choice, self._is_update = choice, is_update
        self.values: Values = {}  # the base values that the training uses
        self._base_rates: list[tuple[Any, list[Any]]] = []

    @property
    def record(self) -> dict[str, Any]:
        """The record that is saved with the state."""
        return {"run": run_id(), "values": self.values}

    def note_launch(self, objects: Mapping[str, Any]) -> None:
        """Record the launch's values. Call this before the optimizers and schedulers are loaded."""
        self.values = base_values(groups_in(objects))
        self._base_rates = [(one, list(one.base_lrs)) for one in _schedulers_in(objects.values())]

    def settle(self, record: Mapping[str, Any] | None, objects: Mapping[str, Any]) -> None:
        """Resolve any differences after each load. `record` is the saved one, if there is one."""
        if self.settle_groups(record, groups_in(objects)):
            for scheduler, rates in self._base_rates:
                scheduler.base_lrs[: len(rates)] = rates
                scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]

    def settle_groups(self, record: Mapping[str, Any] | None, groups: Groups) -> bool:
        """Raise, or leave the winning values in the groups. Return whether the new ones won."""
        saved: Values = record["values"] if record else _known_without_a_record(groups)
        differences = [
            Difference(name, key, old, self.values[name][key])
            for name in saved
            for key, old in saved[name].items()
            if name in groups and self.values.get(name, {}).get(key, old) != old
        ]
        if not differences:
            return False
        if self._choice == "new":
            for difference in differences:
                _apply(groups[difference.group], difference)
            return True
        is_a_restart = record and is_this_run(record["run"]) and not self._is_update
        if self._choice is None and not is_a_restart:
            raise MismatchError(_refusal(differences))
        self.values = {name: own | saved.get(name, {}) for name, own in self.values.items()}
        return False


def groups_in(objects: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for name, obj in objects.items():
        if isinstance(parts := getattr(obj, "optimizers", None), list):  # torchtitan's container
            groups |= groups_in({f"{name}[{number}]": part for number, part in enumerate(parts)})
        elif isinstance(own := getattr(obj, "param_groups", None), list):
            groups |= {f"group {number} of {name}": group for number, group in enumerate(own)}
    return groups


def base_values(groups: Groups) -> Values:
    """Return each group's settings before scheduling. Schedulers keep the rate as `initial_lr`."""
    values: Values = {}
    for name, group in groups.items():
        given = group | ({"lr": group["initial_lr"]} if "initial_lr" in group else {})
        plain = {key: _plain(value) for key, value in given.items() if key not in _IGNORED}
        values[name] = {key: value for key, value in plain.items() if value is not None}
    return values


def _known_without_a_record(groups: Groups) -> Values:
    """Only `initial_lr` is sure to be from the launch. The script may have changed other values."""
    scheduled = {name: group for name, group in groups.items() if "initial_lr" in group}
    return {name: {"lr": values["lr"]} for name, values in base_values(scheduled).items()}


def _plain(value: Any) -> Any:
    """Convert a setting to plain data, or to None if it cannot be compared."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        return value.item()
    return value if type(value) in (bool, int, float, str) else None


def _apply(group: dict[str, Any], difference: Difference) -> None:
    """Put the new value into the group. A schedule goes on from where it is, scaled to it."""
    _, key, old, new = difference
    if key == "lr":
        if "initial_lr" in group:
            _set(group, "initial_lr", new)
        new = _plain(group["lr"]) / old * new if old else new
    _set(group, key, new)


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if torch.is_tensor(present := group.get(key)):
        present.fill_(value)
    else:
        group[key] = tuple(value) if isinstance(present, tuple) else value


def _schedulers_in(objects: Iterable[Any]) -> Iterator[Any]:
    for obj in objects:
        attributes = getattr(obj, "__dict__", {})
        if "base_lrs" in attributes and "optimizer" in attributes:
            yield obj
        inner = attributes.get("_schedulers") or attributes.get("schedulers")
        yield from _schedulers_in(inner if isinstance(inner, list | tuple) else ())
        yield from _schedulers_in([attributes["scheduler"]] if "scheduler" in attributes else ())


def _refusal(differences: list[Difference]) -> str:
    # Most scripts give every group the same value, which is then shown once.
    by_change = {(d.key, repr(d.saved), repr(d.new)): d.group for d in reversed(differences)}
    shown = [
        f"{key} was {old} and is now {new} in {group}"
        for (key, old, new), group in reversed(by_change.items())
    ]
    return (
        f"{'; '.join(shown[:_MOST_SHOWN])}. The saved run was launched with other hyperparameters "
        'than this one. To choose the values, pass hyperparameters="new" or "saved".'
    )
