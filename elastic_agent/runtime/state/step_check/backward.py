"""Tells an observer of each backward pass. The step check's uses of autograd's private names."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch


class BackwardObserver(Protocol):
    def before_backward(self, roots: Sequence[torch.Tensor]) -> None: ...

    def after_backward(self) -> None: ...

    def remove_hooks(self) -> None:
        """Called before a pass that is not observed, as the compiler would trace any hook."""


_observer: BackwardObserver | None = None
_is_wrapped = False


def observe(observer: BackwardObserver) -> None:
    """Replace any earlier observer."""
    global _observer
    _observer = observer
    if not _is_wrapped and "torch._dynamo" in sys.modules:  # Every optimizer imports it.
        _wrap()


def stop_observing(observer: BackwardObserver) -> None:
    global _observer
    if _observer is observer:
        _observer = None


def parameters_of(roots: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters in the autograd graph, in the order of their use.

    Under FSDP these are the unsharded parameters, whose gradients are this rank's own.
    """
    nodes: list[Any] = [root.grad_fn for root in roots if getattr(root, "grad_fn", None)]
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


def _wrap() -> None:
    """Wrap `torch.autograd.backward`, which `Tensor.backward` calls. torch has no hook for it."""
    global _is_wrapped
    backward, compiled_autograd = torch.autograd.backward, torch._dynamo.compiled_autograd
    compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
    outer_pass = torch._C._current_graph_task_id

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def remove_hooks() -> None:
        if _observer:
            _observer.remove_hooks()

    def observed(tensors: Any, *args: Any, **kwargs: Any) -> None:
        observer = _observer
        roots = tensors if isinstance(tensors, (list, tuple)) else (tensors,)
        if compiler_callback() or compiled_autograd.compiled_autograd_enabled:
            remove_hooks()
        elif observer and roots and isinstance(roots[0], torch.Tensor) and outer_pass() == -1:
            observer.before_backward(roots)
            try:
                return backward(tensors, *args, **kwargs)
            finally:
                observer.after_backward()
        return backward(tensors, *args, **kwargs)

    torch._dynamo.eval_frame.skip_code(observed.__code__)
    torch.autograd.backward, _is_wrapped = functools.wraps(backward)(observed), True
