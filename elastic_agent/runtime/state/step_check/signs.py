"""Takes a few sums in every step, which show when the step went wrong and on which rank.

After the gradients are reduced, every rank has the NaN. So the origin shows only in a rank's own
loss and gradients. Neither is a fault by itself, as a gradient scaler or the script may drop such a
step. The step is bad only if the parameters then turn non-finite.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from elastic_agent.runtime.checkpoints.tensors import is_dense
from elastic_agent.runtime.state import sharding
from elastic_agent.runtime.state.resume_check.fingerprint import digest
from elastic_agent.runtime.state.resume_check.module_calls import is_plain_execution, module_calls
from elastic_agent.runtime.state.sampling import sample
from elastic_agent.runtime.state.step_check.readout import Readout

_SMALL = 16384  # values; a tensor of up to this size is summed in full
_SAMPLED_VALUES = 256  # of a larger one
_WATCHED_PARAMETERS = 8
_FIRST_LAYERS = 8  # parameters, among which one with a small gradient is chosen
_INPUT_TENSORS = 2  # of each call
_MOST_SUMS = 1024  # of each kind, in one step

_observer: "Observer | None" = None


class Signs(NamedTuple):
    """What one rank has seen of one step."""

    after: int  # the commit before
    step: int
    own_fault: str  # what was not finite before any reduction, or ""
    inputs: str  # a digest, or "" if no input was seen
    parameters: float  # the sum of some parameters, at the end of the step


@dataclass
class _Sums:
    inputs: list[torch.Tensor] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    gradients: list[torch.Tensor] = field(default_factory=list)


class PendingSigns:
    def __init__(self, after: int, step: int, sums: _Sums, parameters: list[torch.Tensor]) -> None:
        self.after, self.step = after, step
        self._counts = len(sums.inputs), len(sums.losses), len(sums.gradients)
        self._readout = Readout([*sums.inputs, *sums.losses, *sums.gradients, *parameters])

    def read(self, is_cancelled: Callable[[], bool]) -> Signs | None:
        """Wait for the GPU, or return None once cancelled. Any thread may call this."""
        if (values := self._readout.wait(is_cancelled)) is None:
            return None
        rest = iter(values)
        inputs, losses, gradients = ([next(rest) for _ in range(n)] for n in self._counts)
        own_fault = ""
        if not all(map(math.isfinite, losses)):
            own_fault = "the loss is not finite"
        elif not all(map(math.isfinite, gradients)):
            own_fault = "a gradient is not finite"
        seen = digest(repr(inputs).encode()) if inputs else ""
        return Signs(self.after, self.step, own_fault, seen, sum(rest))


class Observer:
    """Observes the steps of the training thread. A process has one observer at a time."""

    def __init__(self) -> None:
        self._is_thorough = self._is_ignored = False
        self._calls, self._sums = module_calls("inputs"), _Sums()
        self._parameters: list[torch.Tensor] = []
        self._first_layer: list[torch.Tensor] | None = None

    def choose_parameters(self, trained: Sequence[torch.Tensor]) -> None:
        """Choose a few small ones. A NaN in the backward pass reaches all earlier layers."""
        small = [one for one in trained if sharding.local_of(one).numel() <= _SMALL]
        spread = small[:: math.ceil(len(small) / _WATCHED_PARAMETERS) or 1] or list(trained[:1])
        devices = [sharding.local_of(one).device for one in spread]
        self._parameters = [
            one for one, at in zip(spread, devices, strict=True) if at == devices[0]
        ]

    def begin_step(self, *, is_thorough: bool, is_ignored: bool) -> None:
        """If `is_thorough`, all gradients are summed. If `is_ignored`, only the parameters are."""
        global _observer
        self._is_thorough, self._is_ignored = is_thorough, is_ignored
        _observer, self._sums = self, _Sums()
        if "torch._dynamo" in sys.modules:  # Every optimizer imports it.
            _wrap_backward()
        self._calls.watch(self._on_call)

    def end_step(self, after: int, step: int) -> PendingSigns:
        with torch.no_grad():
            parts = [_part_of(one) for one in self._parameters]
            flat = [torch._C._nn.flatten_dense_tensors(parts)] if parts else []
            total = [(v.abs() if v.is_complex() else v).sum(dtype=torch.float64) for v in flat]
        return PendingSigns(after, step, self._sums, total)

    def stop(self) -> None:
        global _observer
        if _observer is self:
            _observer = None
            self._calls.stop()

    def before_backward(self, outputs: Any) -> list[Any]:
        """Note the loss, and return the handles of hooks that must be removed after the pass."""
        roots = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        if self._is_ignored or not (isinstance(roots, list | tuple) and is_plain_execution()):
            return []
        roots = [root for root in roots if isinstance(root, torch.Tensor)]
        for root in roots:
            _add_sum(self._sums.losses, _part_of(root))
        self._calls.watch(self._on_call)  # for the next batch, if gradients are being accumulated
        if _is_autograd_compiled():
            return []
        if self._is_thorough:
            return [leaf.register_hook(self._on_whole_gradient) for leaf in _parameters_of(roots)]
        if self._first_layer is None:
            first = _parameters_of(roots)[:_FIRST_LAYERS]
            self._first_layer = ([one for one in first if one.numel() <= _SMALL] or first)[:1]
        trained = (leaf for leaf in self._first_layer if leaf.requires_grad)
        return [leaf.register_hook(self._on_gradient) for leaf in trained]

    def _on_gradient(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            _add_sum(self._sums.gradients, _part_of(gradient))

    def _on_whole_gradient(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            _add_sum(self._sums.gradients, sharding.local_of(gradient), most=math.inf)

    def _on_call(self, _: torch.nn.Module, arguments: Any, __: object) -> bool:
        for tensor in _tensors_among(arguments)[:_INPUT_TENSORS]:
            _add_sum(self._sums.inputs, sharding.local_of(tensor))
        return False


def _part_of(tensor: torch.Tensor) -> torch.Tensor:
    local = sharding.local_of(tensor)
    if not is_dense(local) or local.numel() <= _SMALL:
        return local
    values = sample(local, _SAMPLED_VALUES)
    return local if values is None else values


def _add_sum(sums: list[torch.Tensor], tensor: torch.Tensor, most: float = _MOST_SUMS) -> None:
    is_readable = is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda)
    if is_readable and not tensor.is_complex() and len(sums) < most:
        wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        sums.append(tensor.detach().sum(dtype=wide))


def _tensors_among(value: Any, depth: int = 3) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    if not depth or not isinstance(value, dict | list | tuple):
        return []
    first = (item for _, item in zip(range(8), items, strict=False))
    return [tensor for item in first for tensor in _tensors_among(item, depth - 1)]


def _parameters_of(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters in the autograd graph, in the order of their first use.

    Under FSDP these are the unsharded parameters, whose gradients are this rank's own.
    """
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn]
    seen, found = set(nodes), []
    while nodes:
        node = nodes.pop()
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
                if isinstance(leaf := getattr(earlier, "variable", None), torch.nn.Parameter):
                    found.append((node._sequence_nr(), leaf))
    return [leaf for _, leaf in sorted(found, key=lambda pair: pair[0])]


def _is_autograd_compiled() -> bool:
    """Compiled autograd would trace the hooks."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def _before_backward(outputs: Any) -> list[Any]:
    return _observer.before_backward(outputs) if _observer else []


@functools.cache
def _wrap_backward() -> None:
    """Wrap `torch.autograd.backward`, which `Tensor.backward` calls. torch has no hook for it."""
    backward = torch.autograd.backward

    before = torch.compiler.disable(_before_backward)

    def observed(tensors: Any, *args: Any, **kwargs: Any) -> None:
        hooks = before(tensors)
        try:
            backward(tensors, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    torch._dynamo.eval_frame.skip_code(observed.__code__)
    torch.autograd.backward = functools.wraps(backward)(observed)
