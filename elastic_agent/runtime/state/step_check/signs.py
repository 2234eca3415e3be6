"""Takes a few values from every step, which show when the step went wrong and on which rank.

After the gradients are reduced, every rank has the NaN. So the origin shows only in a rank's own
loss and gradients. Neither is a fault by itself, as a gradient scaler or the script may drop such a
step. The step is bad only if the parameters then turn non-finite.

This code runs at every step, with cold caches, where each call costs several microseconds. So the
training thread only collects tensors. Their sums are left to the GPU, or to the reading thread.
"""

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

_SMALL = 16384  # values; a tensor of up to this size is summed in full
_SAMPLED_VALUES = 256  # of a larger one
_WATCHED_PARAMETERS = 4
_FIRST_LAYERS = 8  # parameters, among which one with a small gradient is chosen
_MOST_TENSORS = 1024  # in one step, which a script that seldom commits makes very long

_INPUT, _LOSS, _GRADIENT, _PARAMETERS = range(4)
_Collected = list[tuple[int, torch.Tensor]]  # each tensor with what it is


class Signs(NamedTuple):
    """What one rank has seen of one step."""

    after: int  # the commit before
    step: int
    own_fault: str  # what was not finite before any reduction, or ""
    inputs: str  # a digest, or "" if no input was seen
    parameters: float  # the sum of some parameters, at the end of the step


class PendingSigns(NamedTuple):
    after: int
    step: int
    on_cpu: _Collected
    kinds_on_gpu: Sequence[int]
    sums_on_gpu: Readout | None

    def read(self, is_cancelled: Callable[[], bool]) -> Signs | None:
        """Wait for the GPU, or return None once cancelled. Any thread may call this."""
        if (values := self.sums_on_gpu.wait(is_cancelled) if self.sums_on_gpu else []) is None:
            return None
        sums = list(zip(self.kinds_on_gpu, values, strict=True))
        for kind, tensor in self.on_cpu:
            if (total := _sum_of(kind, tensor)) is not None:
                sums.append((kind, total.item()))
        faulty = {kind for kind, total in sums if not math.isfinite(total)}
        own_fault = "a gradient is not finite" if _GRADIENT in faulty else ""
        own_fault = "the loss is not finite" if _LOSS in faulty else own_fault
        inputs = [total for kind, total in sums if kind == _INPUT]
        parameters = sum(total for kind, total in sums if kind == _PARAMETERS)
        seen = digest(repr(inputs).encode()) if inputs else ""
        return Signs(self.after, self.step, own_fault, seen, parameters)


class Observer:
    """Observes the steps of the training thread. A process has one observer at a time."""

    def __init__(self) -> None:
        self._calls = module_calls()
        self._on_cpu: _Collected = []
        self._on_gpu: _Collected = []
        self._parameters: list[torch.Tensor] = []
        self._are_plain = False  # whether `_parameters` need no unwrapping or sampling
        self._is_thorough = self._is_ignored = self._is_in_backward = False
        self._hooks: list[Any] | None = None  # on gradients

    def choose_parameters(self, trained: Sequence[torch.Tensor]) -> None:
        """Choose a few small ones. A NaN in the backward pass reaches all earlier layers."""
        small = [one for one in trained if sharding.local_of(one).numel() <= _SMALL]
        spread = small[:: math.ceil(len(small) / _WATCHED_PARAMETERS) or 1] or list(trained[:1])
        self._are_plain = bool(small) and not any(map(sharding.is_dtensor, spread))
        # Flattening a single tensor would not copy it.
        self._parameters = spread * 2 if len(spread) == 1 else spread

    def begin_step(self, is_thorough: bool, is_ignored: bool) -> None:
        """If `is_thorough`, all gradients are summed. If `is_ignored`, no loss or gradient is."""
        self._is_thorough, self._is_ignored = is_thorough, is_ignored
        self._on_cpu, self._on_gpu = [], []
        backward.observe(self)
        self._calls.peek(self._on_call)

    def end_step(self, after: int, step: int) -> PendingSigns:
        if self._are_plain:
            parts = [parameter.data for parameter in self._parameters]
        else:
            parts = [_part_of(parameter).data for parameter in self._parameters]
        try:
            if parts:
                self._collect(_PARAMETERS, torch._C._nn.flatten_dense_tensors(parts))
        except RuntimeError:  # The parameters are on several devices.
            self._parameters = self._parameters[:1] * 2
        on_cpu, on_gpu = self._on_cpu, self._on_gpu
        self._on_cpu, self._on_gpu = [], []
        if not on_gpu:
            return PendingSigns(after, step, on_cpu, (), None)
        kinds, sums = zip(*on_gpu, strict=True)
        return PendingSigns(after, step, on_cpu, kinds, Readout(sums))

    def stop(self) -> None:
        backward.stop_observing(self)
        self._calls.stop_peeking(self._on_call)
        self.remove_hooks()

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        if self._is_ignored or (not roots[0].is_cpu and not is_plain_execution()):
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
        self._calls.peek(self._on_call)  # for the next batch, if gradients are being accumulated

    def remove_hooks(self) -> None:
        hooks, self._hooks = self._hooks, None
        for hook in hooks or ():
            hook.remove()

    def _hook(self, parameters: Sequence[torch.Tensor]) -> None:
        @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
        def on_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is None or not self._is_in_backward:
                return
            if not self._is_thorough:
                self._collect(_GRADIENT, gradient if is_small else _part_of(gradient).clone())
            elif (total := _sum_of(_GRADIENT, gradient, is_whole=True)) is not None:
                (self._on_cpu if total.is_cpu else self._on_gpu).append((_GRADIENT, total))

        is_small = all(parameter.numel() <= _SMALL for parameter in parameters)
        self._hooks = [one.register_hook(on_gradient) for one in parameters if one.requires_grad]

    def _on_call(self, arguments: Sequence[Any]) -> None:
        """Collect the first tensor among the arguments, or else in the first of them."""
        for _ in range(2):
            for argument in arguments:
                if isinstance(argument, torch.Tensor):
                    if argument.is_cpu or is_plain_execution():
                        self._collect(_INPUT, argument.data if argument.requires_grad else argument)
                    return
            first = next(iter(arguments), None)
            values = list(first.values()) if isinstance(first, dict) else first
            arguments = values[:8] if isinstance(values, list | tuple) else ()

    def _collect(self, kind: int, tensor: torch.Tensor) -> None:
        if len(self._on_cpu) + len(self._on_gpu) > _MOST_TENSORS and kind != _PARAMETERS:
            return
        # Hold only a few tensors, and only on the CPU. No other thread may start work on a GPU.
        if tensor.is_cpu and len(self._on_cpu) < 8:
            self._on_cpu.append((kind, tensor))
        elif (total := _sum_of(kind, tensor)) is not None:
            (self._on_cpu if total.is_cpu else self._on_gpu).append((kind, total))


def _part_of(tensor: torch.Tensor) -> torch.Tensor:
    local = sharding.local_of(tensor)
    if local.numel() <= _SMALL or (values := sample(local, _SAMPLED_VALUES)) is None:
        return local
    return values


def _sum_of(kind: int, tensor: torch.Tensor, *, is_whole: bool = False) -> torch.Tensor | None:
    """Return None if the tensor is of a kind that cannot be summed."""
    local = sharding.local_of(tensor) if is_whole or kind == _INPUT else _part_of(tensor)
    is_exotic = local.is_complex() or (local.is_floating_point() and local.element_size() < 2)
    if is_exotic or not (is_dense(local) and (local.is_cpu or local.is_cuda)):
        return None
    is_wide = kind == _PARAMETERS or local.dtype == torch.float64  # They must never overflow.
    return local.sum(dtype=torch.float64 if is_wide else torch.float32)
