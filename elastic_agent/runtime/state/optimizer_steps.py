"""Sees every optimizer of this process make its steps, also one that `restore` was not given."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_steps: "weakref.WeakKeyDictionary[torch.optim.Optimizer, int]" = weakref.WeakKeyDictionary()
_had_state: "weakref.WeakKeyDictionary[torch.optim.Optimizer, bool]" = weakref.WeakKeyDictionary()


def counts() -> dict[torch.optim.Optimizer, int]:
    """Return how many steps each has begun since `watch`. A compiled step is not seen."""
    return dict(_steps)


def began_without_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it had no state at its first step since `forget_first_steps`."""
    return not _had_state.get(optimizer, True)


def forget_first_steps() -> None:
    _had_state.clear()


@functools.cache
def watch() -> None:
    """The hook is never removed, because a compiled step would then be compiled again."""

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            _steps[optimizer] = _steps.get(optimizer, 0) + 1
            _had_state.setdefault(optimizer, bool(optimizer.state))

    register_optimizer_step_pre_hook(before_step)
