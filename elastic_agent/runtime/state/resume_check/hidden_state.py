"""Reads the state that scripts often forget to hand over, without waiting for a GPU."""

import gc
import marshal
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.state import optimizer_steps, optimizers, stateful
from elastic_agent.runtime.state.resume_check.fingerprint import digest

# Only these are compared. Others may be derived from gradients, which are not bitwise reproducible.
_HYPERPARAMETERS = ("lr", "betas", "momentum", "weight_decay", "eps")
_GROUPS = 4  # of each optimizer


class HiddenState:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._began = self._commit_before = self._last_commit = optimizer_steps.mark()
        self._given = {name: obj for name, obj in objects.items() if isinstance(obj, Optimizer)}
        self._has_given_scheduler = {id(getattr(o, "optimizer", None)) for o in objects.values()}
        modules = stateful.modules_among(objects)
        self._parameters = {name: list(module.parameters()) for name, module in modules.items()}
        self._schedulers: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]]
        self._schedulers = weakref.WeakKeyDictionary()

    def note_commit(self) -> None:
        self._commit_before, self._last_commit = self._last_commit, optimizer_steps.mark()

    def has_gradients(self) -> bool:
        weights = (p for o in self._optimizers().values() for p in optimizers.parameters_of(o))
        return any(weight.grad is not None for weight in weights)

    def is_accumulating_gradients(self) -> bool:
        """Whether the last commit came between two optimizer steps, with gradients pending."""
        # A compiled step is never seen, so the absence of a step shows nothing then.
        are_steps_seen = optimizer_steps.stepped_since(self._began)
        has_just_stepped = optimizer_steps.stepped_since(self._commit_before)
        return bool(are_steps_seen) and not has_just_stepped and self.has_gradients()

    def hyperparameters(self, *, only_given: bool) -> dict[str, Any]:
        """An optimizer that `restore` was not given is unknown until it has made a step."""
        return {
            f"{key} of {name}" + (f" in group {number}" if number else ""): _on_host(group[key])
            for name, optimizer in (self._given if only_given else self._optimizers()).items()
            for number, group in enumerate(optimizer.param_groups[:_GROUPS])
            for key in _HYPERPARAMETERS
            if key in group
        }

    def trained(self) -> dict[str, int]:
        """A `state_dict` does not say which parameters the script has frozen or thawed."""
        return {name: sum(p.requires_grad for p in own) for name, own in self._parameters.items()}

    def counters(self, *, since_restore: bool) -> dict[str, int]:
        """With `since_restore`, an optimizer has state only if it had some in its first step."""
        counters = {}
        for name, optimizer in self._optimizers().items():
            if name not in self._given:
                is_new = since_restore and optimizer_steps.began_without_state(optimizer)
                counters[name] = 0 if is_new else _steps_in_state_of(optimizer)
            if schedulers := self._schedulers_of(optimizer):
                counters[f"the scheduler of {name}"] = max(one["last_epoch"] for one in schedulers)
        return counters

    def _optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizers under names that survive a restart. Leave out ambiguous ones."""
        stepped = optimizer_steps.stepped_since(self._began)
        others = [o for o in stepped if o not in self._given.values()]
        names = [
            f"the {type(o).__name__} with {len(optimizers.parameters_of(o))} parameters"
            for o in others
        ]
        times = Counter(names)
        return self._given | {n: o for n, o in zip(names, others, strict=True) if times[n] == 1}

    def _schedulers_of(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Return the attributes of the optimizer's schedulers that `restore` was not given.

        Most schedulers rarely change the rate, so only their position shows that they started anew.
        Searching the heap for them takes milliseconds, and is done once.
        """
        is_scheduled = "initial_lr" in optimizer.param_groups[0]
        if not is_scheduled or id(optimizer) in self._has_given_scheduler:
            return []
        if optimizer not in self._schedulers:
            referrers = (getattr(one, "__dict__", one) for one in gc.get_referrers(optimizer))
            self._schedulers[optimizer] = list(filter(_is_scheduler_with_a_position, referrers))
        return self._schedulers[optimizer]


def digests_of_generators(states: Mapping[str, Any]) -> dict[str, str]:
    def as_bytes(state: Any) -> bytes:
        if isinstance(state, torch.Tensor):
            return bytes(bytes_of(state))
        # Marshal version 2 ignores which objects are shared, and takes NumPy's arrays as buffers.
        return marshal.dumps(state, 2)

    return {name: digest(as_bytes(state)) for name, state in states.items()}


def _steps_in_state_of(optimizer: Optimizer) -> int:
    """Return the optimizer's step count. If it has state but no count on the host, return 1."""
    if not optimizer.state:
        return 0
    state = next(iter(optimizer.state.values()))
    steps = _on_host(state.get("step")) if isinstance(state, dict) else None
    return max(1, int(steps)) if isinstance(steps, float | int) else 1


def _is_scheduler_with_a_position(attributes: Any) -> bool:
    """`ExponentialLR` only multiplies the optimizer's rate, and so needs no restoring."""
    if not isinstance(attributes, dict):
        return False
    is_exponential = "gamma" in attributes and not (
        attributes.keys() & {"step_size", "milestones", "total_size"}
    )
    return isinstance(attributes.get("last_epoch"), int) and not is_exponential


def _on_host(value: Any) -> Any:
    """Convert a value to plain numbers, or to None if it is on a GPU or is not a number."""
    if isinstance(value, list | tuple):
        return list(map(_on_host, value))
    if isinstance(value, torch.Tensor):
        return value.item() if value.is_cpu and value.numel() == 1 else None
    return float(value) if isinstance(value, int | float) else None
