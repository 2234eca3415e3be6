"""Sees every optimizer of this process make its steps, also one that `restore` was not given."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# How many steps each optimizer has made, in the order of their first.
_steps: "weakref.WeakKeyDictionary[torch.optim.Optimizer, int]" = weakref.WeakKeyDictionary()


def counts() -> dict[torch.optim.Optimizer, int]:
    """Steps are counted from the first call of this. A compiled step is not seen."""
    _install_hook()
    return dict(_steps)


@functools.cache
def _install_hook() -> None:
    """The hook is never removed, because a compiled step would then be compiled again."""

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            _steps[optimizer] = _steps.get(optimizer, 0) + 1

    register_optimizer_step_post_hook(count)
