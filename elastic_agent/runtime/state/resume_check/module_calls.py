"""Watches the outermost module calls in one step, and leaves no hook on a module between calls.

A hook that stayed on the script's modules would be copied and pickled with them, and would keep
them from being scripted or captured. So a global hook waits for the next call, and removes itself
as that begins. It hooks the called module for that one call, and comes back after it if more are
wanted.

Compiled code never meets the global hook if it is entered from a module that is not compiled. Once
any code is compiled that is entered in another way, this process watches no more calls: a hook that
came and went would make torch recompile that code again and again.

The resume check's uses of torch's private names are all in this module.
"""

import contextlib
import functools
import math
import os
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_pre_hooks, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from elastic_agent.boot._resilient_import_hook import after_import

# A callback that gets a module, its arguments and its output, and returns whether to watch on.
OnCall = Callable[[torch.nn.Module, object, object], bool]

_PEEK = -1  # the key of a global hook; torch counts its own from 0
_MOST_CALLS = 256  # An evaluation between two steps is not watched to its end.
_WARNING_OF_GLOBAL_HOOKS = r"Using `torch.compile\(module\)` when there are global hooks"
_SHARE = 0.0007  # The hooks' share of the time. The rest of 0.1% is margin, and the optimizer hook.
# A round's first snapshots are always observed, which costs some tens of milliseconds in all.
_FREE_SNAPSHOTS = 64


class ModuleCalls:
    """A process has one instance, which `module_calls` returns."""

    def __init__(self) -> None:
        self.seconds = 0.0  # inside the hooks, since `watch`
        self._hook: RemovableHandle | None = None
        self._on_call: OnCall | None = None
        self._calls_left, self._watcher = 0, (0, 0)
        self._on_peek: Callable[[Sequence[Any]], None] | None = None
        self._peeker = 0  # a thread
        self._compiler_callbacks: Any = None
        compiler = sys.modules.get("torch._dynamo.convert_frame")
        self._is_safe = not getattr(compiler, "FRAME_COUNTER", 0)
        os.register_at_fork(after_in_child=self.stop_peeking)
        after_import("torch._dynamo.callback", "callback_handler", self._watch_compiler)
        warnings.filterwarnings("ignore", _WARNING_OF_GLOBAL_HOOKS)

    def watch(self, on_call: OnCall) -> None:
        """Report this thread's calls of trained modules to `on_call`, until `stop`."""
        self.stop()
        self.seconds = 0.0
        callbacks = self._compiler_callbacks
        if callbacks and self._on_compile not in callbacks.start_callbacks:
            self._is_safe = False  # `torch.compiler.reset` has dropped the callback.
        if self._is_safe:
            self._on_call, self._calls_left = on_call, _MOST_CALLS
            self._watcher = os.getpid(), threading.get_ident()
            self._hook = register_module_forward_pre_hook(self._before_call)

    def stop(self) -> None:
        hook, self._hook, self._on_call = self._hook, None, None
        if hook:
            hook.remove()

    def peek(self, on_peek: Callable[[Sequence[Any]], None]) -> None:
        """Give `on_peek` the arguments of this thread's next call. This costs very little."""
        callbacks = self._compiler_callbacks
        if self._is_safe and (not callbacks or self._on_compile in callbacks.start_callbacks):
            self._on_peek, self._peeker = on_peek, threading.get_ident()
            _global_forward_pre_hooks[_PEEK] = self._peek_at_call

    def stop_peeking(self, only: object = None) -> None:
        if only is None or only == self._on_peek:
            _global_forward_pre_hooks.pop(_PEEK, None)
            self._on_peek = None

    def _peek_at_call(self, _: torch.nn.Module, args: Sequence[Any]) -> None:
        if torch.compiler.is_compiling() or self._peeker != threading.get_ident():
            return
        if _global_forward_pre_hooks.pop(_PEEK, None) and self._on_peek:
            # torch gives a global hook no keyword arguments, so take them from the caller.
            self._on_peek(args or list(sys._getframe(1).f_locals.get("kwargs", {}).values()))

    def _before_call(self, module: torch.nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self._hook and self._watcher == (os.getpid(), threading.get_ident()):
            began = time.perf_counter()
            self._hook.remove()
            with contextlib.suppress(RuntimeError):  # A scripted module takes no hooks.
                self._hook = module.register_forward_hook(self._after_call, with_kwargs=True)
            self.seconds += time.perf_counter() - began

    def _after_call(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        on_call, began = self._on_call, time.perf_counter()
        self.stop()
        self._calls_left -= 1
        if on_call is None or not is_plain_execution():
            return
        module = _unwrapped(module)
        wants_more = on_call(module, (args, kwargs), output) if _is_trained(module) else True
        if wants_more and self._calls_left and self._is_safe:
            self._on_call = on_call
            self._hook = register_module_forward_pre_hook(self._before_call)
        self.seconds += time.perf_counter() - began

    def _watch_compiler(self, callbacks: Any) -> Any:
        callbacks.register_start_callback(self._on_compile)
        self._compiler_callbacks = callbacks
        return callbacks

    def _on_compile(self, *details: Any) -> None:
        """torch calls this before it looks at the hooks. Release 2.6 passes no `details`."""
        is_tracing = all(one.callback_trigger.name == "DYNAMO" for one in details)
        if is_tracing and not _is_inside_an_uncompiled_module():
            self._is_safe = False
            self.stop()
            self.stop_peeking()


@functools.cache
def module_calls() -> ModuleCalls:
    return ModuleCalls()


class HookBudget:
    """Keeps the time inside the hooks on modules under 0.1% of the training's."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began, self._snapshots = clock, clock(), 0
        self._costs: deque[float] = deque(maxlen=7)
        self._cost = 0.0  # the median, which another thread may read

    @property
    def shortest_interval(self) -> float:
        """The seconds between snapshots at which the steps after all of them can be observed."""
        return 1.2 * self._cost / _SHARE

    def note_observation(self, seconds: float) -> None:
        self._costs.append(seconds)
        self._cost = statistics.median_low(self._costs)

    def allows_observation(self) -> bool:
        """Whether to observe the step after this snapshot. Call it at every snapshot.

        If the budget is short, every second or fourth is observed, and so on. Powers of two make
        ranks whose hooks cost about the same choose the same snapshots.
        """
        self._snapshots += 1
        allowed = _SHARE * (self._clock() - self._began) / self._snapshots
        if self._snapshots <= _FREE_SNAPSHOTS or self._cost <= allowed:
            return True
        every: int = 2 ** math.ceil(math.log2(self._cost / allowed))
        return self._snapshots % every == 0


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Unwrap a module, as a wrapper's `training` flag misleads: Lightning leaves DDP's false."""
    while type(module).__name__ in ("DistributedDataParallel", "OptimizedModule"):
        module = next(module.children())
    return module


def _is_trained(module: torch.nn.Module) -> bool:
    """False in an evaluation, which a restart may not repeat, and for a frozen encoder."""
    return (
        module.training
        and torch.is_grad_enabled()
        and any(parameter.requires_grad for parameter in module.parameters())
    )


def is_plain_execution() -> bool:
    """False in a backward pass, and wherever operations are traced, counted or captured."""
    return not (
        torch._C._current_graph_task_id() != -1
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or (torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing())
    )


def _is_inside_an_uncompiled_module() -> bool:
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("torch.nn.modules.module", "_call_impl"):
            return True
        if module == "torch._dynamo.eval_frame" and function != "__call__":
            return False
    return False
