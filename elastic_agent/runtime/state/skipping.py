"""Leaves the optimizer's update out of chosen steps. All else in such a step runs as usual."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from elastic_agent.runtime.checkpoints import json_lines
from elastic_agent.runtime.checkpoints.access import is_lasting
from elastic_agent.runtime.state import optimizers, sharding

Ranges = Sequence[Sequence[int]]  # each has a first and a last step


def is_among(step: int, ranges: Ranges) -> bool:
    return any(first <= step <= last for first, last in ranges)


def are_alike(after: int, step: int, ranges: Ranges) -> bool:
    """Whether the steps between two commits are all to be skipped, or none of them."""
    if is_among(after + 1, ranges):
        return any(first <= after + 1 and step <= last for first, last in ranges)
    return not any(after < first <= step for first, _ in ranges)


def recorded_in(log: Path, ordered: Ranges, *, is_a_new_training: bool) -> Ranges:
    """Add the job's skips to a checkpoint folder's log, and return all that the log has.

    A later launch that resumes from the folder then skips the same steps.
    """
    known = [] if is_a_new_training else json_lines.read(log)
    new = [list(one) for one in ordered if list(one) not in known]
    try:
        if is_a_new_training:
            log.unlink(missing_ok=True)
        for one in new:
            json_lines.append(log, one)
    except OSError as error:
        if not is_lasting(error):
            raise
    return [*known, *new]


class SkippedStep:
    """One step without an update. An optimizer ignores a parameter that has no gradient."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.has_met_an_optimizer = False
        self._buffers = [
            (owner, name, buffer.detach().clone())
            for module in modules
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if buffer.is_floating_point() and buffer.element_size() > 1
        ]

    def before_update(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments for `step`. A closure, as Lightning's, makes new gradients."""
        if _only_creates_state(optimizer):
            return args, kwargs
        self.has_met_an_optimizer = True
        _drop_gradients(optimizer)
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": partial(_without_gradients, optimizer, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], partial(_without_gradients, optimizer, args[1]), *args[2:])
        return args, kwargs

    def end(self) -> None:
        """Undo what a bad batch has done to buffers, such as a batch norm's running mean."""
        for owner, name, before in self._buffers:
            buffer = getattr(owner, name)
            now, then = sharding.local_of(buffer), sharding.local_of(before)
            if now.shape == then.shape and not now.isfinite().all() and then.isfinite().all():
                now.detach().copy_(then)


def _only_creates_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is the dummy step with which torch's `get_state_dict` fills a new optimizer."""
    found = (parameter.grad for parameter in optimizers.parameters_of(optimizer))
    gradients = [sharding.local_of(gradient) for gradient in found if gradient is not None]
    is_at_rest = not optimizer.state and all(
        not group.get("lr") for group in optimizer.param_groups
    )
    return is_at_rest and bool(gradients) and not any(one.any() for one in gradients)


def _without_gradients(optimizer: torch.optim.Optimizer, closure: Any) -> Any:
    loss = closure()
    _drop_gradients(optimizer)
    return loss


def _drop_gradients(optimizer: torch.optim.Optimizer) -> None:
    for parameter in optimizers.parameters_of(optimizer):
        parameter.grad = None
