"""Takes a few values from every step, which show when the step went wrong and on which rank.

After the gradients are reduced, every rank has the NaN. So the origin shows only in a rank's own
loss and gradients. Neither is a fault by itself, as a gradient scaler or the script may drop such a
step. The step is bad only if the parameters then turn non-finite.

This code runs at every step, with cold caches, where each call costs several microseconds. So the
training thread only collects tensors, and another thread sums them. A GPU's tensors are joined with
one kernel for each batch, and go to the host once in several steps.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from elastic_agent.runtime.checkpoints.tensors import is_dense
from elastic_agent.runtime.state import sharding
from elastic_agent.runtime.state.resume_check.fingerprint import digest
from elastic_agent.runtime.state.resume_check.module_calls import is_plain_execution, module_calls
from elastic_agent.runtime.state.sampling import sample
from elastic_agent.runtime.state.step_check import backward
from elastic_agent.runtime.state.step_check.readout import Readout

_SMALL = 16384  # values; a tensor of up to this size is taken in full
_SAMPLED_VALUES = 256  # of a larger one
_WATCHED_PARAMETERS = 4
_FIRST_LAYERS = 8  # parameters, among which one with a small gradient is chosen
_MOST_BATCHES = 256  # in one step, which a script that seldom commits makes very long

_JOINABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}

_INPUT, _LOSS, _GRADIENT, _PARAMETERS = range(4)
_Collected = list[tuple[int, torch.Tensor]]  # each tensor with what it is


class Signs(NamedTuple):
    """What one rank has seen of one step."""

    after: int  # the commit before
    step: int
    own_fault: str  # what was not finite before any reduction, or ""
    inputs: str  # a digest, or "" if no input was seen
    parameters: float  # the sum of some parameters, at the end of the step


class _Joined(NamedTuple):
    """Several tensors on a GPU, as one."""

    values: torch.Tensor
    kinds: Sequence[int]
    sizes: list[int]


class PendingSigns(NamedTuple):
    after: int
    step: int
    on_cpu: _Collected
    on_gpu: list[_Joined]


class SignsReadout:
    """Brings the signs of some steps to the host. Create it in the training thread."""

    def __init__(self, steps: Sequence[PendingSigns]) -> None:
        self._steps, self.first_step = steps, steps[0].step
        joined = [one.values for step in steps for one in step.on_gpu]
        self._readout = Readout(joined) if joined else None

    def read(self, is_cancelled: Callable[[], bool]) -> list[Signs] | None:
        """Wait for the GPU, or return None once cancelled. Any thread may call this."""
        if (copies := self._readout.wait(is_cancelled) if self._readout else ()) is None:
            return None
        found, next_copy = [], iter(copies).__next__
        for after, step, on_cpu, on_gpu in self._steps:
            parts = (zip(one.kinds, next_copy().split(one.sizes), strict=True) for one in on_gpu)
            found.append(_signs(after, step, [*on_cpu, *itertools.chain(*parts)]))
        return found


class Observer:
    """Observes the steps of the training thread. A process has one observer at a time."""

    def __init__(self) -> None:
        self._calls = module_calls()
        self._on_cpu: _Collected = []
        self._unjoined: _Collected = []  # on a GPU, from the present batch
        self._on_gpu: list[_Joined] = []
        self._batches = 0  # in the present step
        self._parameters: list[torch.Tensor] = []
        self._are_plain = False  # whether `_parameters` need no unwrapping or sampling
        self._is_thorough = self._is_ignored = self._is_in_backward = False
        self._hooks: list[Any] | None = None  # on gradients

    def choose_parameters(self, trained: Sequence[torch.Tensor]) -> None:
        """Choose a few small ones. A NaN in the backward pass reaches all earlier layers."""
        trained = [one for one in trained if one.dtype in _JOINABLE]
        small = [one for one in trained if sharding.local_of(one).numel() <= _SMALL]
        spread = small[:: math.ceil(len(small) / _WATCHED_PARAMETERS) or 1] or list(trained[:1])
        self._are_plain = bool(small) and not any(map(sharding.is_dtensor, spread))
        self._parameters = spread

    def begin_step(self, is_thorough: bool, is_ignored: bool) -> None:
        """If `is_thorough`, all gradients are summed. If `is_ignored`, no loss or gradient is."""
        self._is_thorough, self._is_ignored = is_thorough, is_ignored
        self._on_cpu, self._on_gpu, self._unjoined, self._batches = [], [], [], 0
        backward.observe(self)
        self._calls.peek(self._on_call)

    def end_step(self, after: int, step: int) -> PendingSigns:
        parts = self._parameters if self._are_plain else map(_part_of, self._parameters)
        for part in parts:
            if part.is_cpu:
                self._on_cpu.append((_PARAMETERS, part.data.clone()))
            elif part.is_cuda:
                self._unjoined.append((_PARAMETERS, part.data))
        if self._unjoined:
            self._join()
        pending = PendingSigns(after, step, self._on_cpu, self._on_gpu)
        self._on_cpu, self._on_gpu = [], []
        return pending

    def stop(self) -> None:
        backward.stop_observing(self)
        self._calls.stop_peeking(self._on_call)
        self.remove_hooks()

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        self._batches += 1
        if self._is_ignored or self._batches > _MOST_BATCHES:
            return
        if not (roots[0].is_cpu or is_plain_execution()):  # A CUDA graph may be being captured.
            return
        self._is_in_backward = True
        self._collect(_LOSS, roots[0].data)
        if self._is_thorough:
            self.remove_hooks()
            self._hook(backward.parameters_of(roots))
        elif self._hooks is None:
            first = backward.parameters_of(roots)[:_FIRST_LAYERS]
            self._hook(([one for one in first if one.numel() <= _SMALL] or first)[:1])

    def after_backward(self) -> None:
        self._is_in_backward = False
        if self._is_thorough:
            self.remove_hooks()
        if self._batches < _MOST_BATCHES:  # Gradients may be accumulated over further batches.
            self._calls.peek(self._on_call)

    def remove_hooks(self) -> None:
        hooks, self._hooks = self._hooks, None
        for hook in hooks or ():
            hook.remove()

    def _hook(self, parameters: Sequence[torch.Tensor]) -> None:
        @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
        def on_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is None or not self._is_in_backward:
                return
            if self._is_thorough and (total := _sum_of(_GRADIENT, gradient)) is not None:
                self._collect(_GRADIENT, total)
            elif not self._is_thorough:
                self._collect(_GRADIENT, gradient)

        self._hooks = [one.register_hook(on_gradient) for one in parameters if one.requires_grad]

    def _on_call(self, arguments: Sequence[Any]) -> None:
        """Collect the first tensor among the arguments, or else in the first of them."""
        for _ in range(2):
            for argument in arguments:
                if isinstance(argument, torch.Tensor):
                    if is_plain_execution():
                        if self._unjoined:  # A CUDA graph is about to overwrite the last loss.
                            self._join()
                        self._collect(_INPUT, argument.data if argument.requires_grad else argument)
                    return
            first = next(iter(arguments), None)
            values = list(first.values()) if isinstance(first, dict) else first
            arguments = values[:8] if isinstance(values, list | tuple) else ()

    def _collect(self, kind: int, tensor: torch.Tensor) -> None:
        """Hold on to a small tensor. A large one is not kept alive for long."""
        is_small = tensor.numel() <= _SMALL
        if is_small and tensor.is_cpu:
            self._on_cpu.append((kind, tensor))
        elif is_small and tensor.is_cuda and tensor.dtype in _JOINABLE and is_dense(tensor):
            self._unjoined.append((kind, tensor))
        elif (total := _sum_of(kind, tensor if kind == _INPUT else _part_of(tensor))) is not None:
            (self._on_cpu if total.is_cpu else self._unjoined).append((kind, total))

    def _join(self) -> None:
        collected, self._unjoined = self._unjoined, []
        device = collected[-1][1].device
        kinds, tensors = zip(*(one for one in collected if one[1].device == device), strict=True)
        with contextlib.suppress(RuntimeError):  # A CUDA graph has overwritten one of them.
            flat = torch._C._nn.flatten_dense_tensors(list(tensors))
            copy = flat if len(tensors) > 1 else flat.clone()
            self._on_gpu.append(_Joined(copy, kinds, [tensor.numel() for tensor in tensors]))


def _signs(after: int, step: int, collected: _Collected) -> Signs:
    totals = ((kind, _sum_of(kind, tensor)) for kind, tensor in collected)
    sums = [(kind, total.item()) for kind, total in totals if total is not None]
    faulty = {kind for kind, total in sums if not math.isfinite(total)}
    own_fault = "a gradient is not finite" if _GRADIENT in faulty else ""
    own_fault = "the loss is not finite" if _LOSS in faulty else own_fault
    inputs = [total for kind, total in sums if kind == _INPUT]
    parameters = sum(total for kind, total in sums if kind == _PARAMETERS)
    return Signs(
        after, step, own_fault, digest(repr(inputs).encode()) if inputs else "", parameters
    )


def _part_of(tensor: torch.Tensor) -> torch.Tensor:
    local = sharding.local_of(tensor)
    if local.numel() <= _SMALL or (values := sample(local, _SAMPLED_VALUES)) is None:
        return local
    return values


def _sum_of(kind: int, tensor: torch.Tensor) -> torch.Tensor | None:
    """Return None if the tensor is of a kind that cannot be summed."""
    local = sharding.local_of(tensor)
    is_exotic = local.is_complex() or (local.is_floating_point() and local.element_size() < 2)
    if is_exotic or not (is_dense(local) and (local.is_cpu or local.is_cuda)):
        return None
    # The sum of finite parameters must not overflow, as that would look like a bad step.
    is_wide = kind == _PARAMETERS or local.dtype == torch.float64
    return local.sum(dtype=torch.float64 if is_wide else torch.float32)
