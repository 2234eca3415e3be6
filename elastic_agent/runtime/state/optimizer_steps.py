"""Records the steps of every optimizer in this process, even one not given to `restore`."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


@dataclass
class _Seen:
    optimizer: "weakref.ref[torch.optim.Optimizer]"
    last_step: int = 0  # on the same scale as `mark`
    had_state: bool | None = None  # at its first step since `forget_first_steps`
    was_captured: bool = False  # at its last step


_seen: dict[int, _Seen] = {}  # by id, which is quicker in the hook than a weak dictionary
_numbers = itertools.count()
# An interceptor gets an optimizer and the arguments of its `step`, and may return other arguments.
Interceptor = Callable[[torch.optim.Optimizer, Any, Any], Any]
_interceptor: Interceptor | None = None
_wait: Callable[[], None] | None = None


def mark() -> int:
    """Return a logical time. Uncompiled optimizer steps are recorded from the first call on."""
    _install_hook()
    return next(_numbers)


def intercept(interceptor: Interceptor) -> None:
    """Call `interceptor` before each uncompiled optimizer step, in place of any earlier one."""
    global _interceptor
    _install_hook()
    _interceptor = interceptor


def stop_intercepting(interceptor: Interceptor) -> None:
    global _interceptor
    if _interceptor == interceptor:
        _interceptor = None


def run_before_steps(wait: Callable[[], None] | None) -> None:
    """Call `wait` before each uncompiled optimizer step, in place of any earlier function."""
    global _wait
    _wait = wait


def stepped_since(moment: int) -> list[torch.optim.Optimizer]:
    found = (one.optimizer() for one in list(_seen.values()) if one.last_step > moment)
    return [optimizer for optimizer in found if optimizer is not None]


def was_captured(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the last recorded step went into a CUDA graph, whose replays run no hook."""
    return id(optimizer) in _seen and _seen[id(optimizer)].was_captured


def began_without_state(optimizer: torch.optim.Optimizer) -> bool:
    return id(optimizer) in _seen and _seen[id(optimizer)].had_state is False


def forget_first_steps() -> None:
    for one in list(_seen.values()):
        one.had_state = None


@functools.cache
def _install_hook() -> None:
    """The hook is never removed, because a compiled step would then be compiled again."""
    register_optimizer_step_pre_hook(_before_step)
    os.register_at_fork(after_in_child=lambda: run_before_steps(None))  # The wait is the parent's.


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    if _wait:
        _wait()
    if (key := id(optimizer)) not in _seen:
        _seen[key] = _Seen(weakref.ref(optimizer, lambda _: _seen.pop(key, None)))
    one = _seen[key]
    one.last_step = next(_numbers)
    one.was_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if one.had_state is None:
        one.had_state = bool(optimizer.state)
    return _interceptor(optimizer, args, kwargs) if _interceptor else None
