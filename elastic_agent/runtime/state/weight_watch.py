"""Tells whether the weights have changed since a commit, so that they are not saved as its step.

No single test shows every change, so three are used. A tensor's version misses fused optimizers,
foreach on DTensors and writes through `.data`. An optimizer's hook misses a compiled or captured
step. A sample of the values misses a change outside the sample.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from elastic_agent.runtime.state import optimizer_steps, optimizers, stateful
from elastic_agent.runtime.state.sampling import sample

_SAMPLED_WEIGHTS = 4
_VALUES_OF_EACH = 64


class WeightWatch:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        weights: list[torch.Tensor] = []
        for obj in objects.values():
            if isinstance(obj, torch.nn.Module):
                weights += obj.parameters()
            elif isinstance(obj, torch.optim.Optimizer):
                weights += optimizers.parameters_of(obj)
            elif stateful.is_plain_dict(obj):
                weights += (t for _, t in stateful.named_tensors(obj) if t.requires_grad)
        self._weights = {id(weight): weight for weight in weights}
        trained = [weight for weight in self._weights.values() if weight.requires_grad]
        self._sampled = trained[:: -math.ceil(len(trained) / _SAMPLED_WEIGHTS) or 1]
        self.note_commit()

    def note_commit(self) -> None:
        """Record the weights' present state, without waiting for a GPU."""
        self._versions, self._moment = self._sum_of_versions(), optimizer_steps.mark()
        self._samples = [values.clone() for values in self._sample()]

    def has_changed(self) -> bool:
        stepped = optimizer_steps.stepped_since(self._moment)
        return (
            self._sum_of_versions() != self._versions
            or any(id(p) in self._weights for o in stepped for p in optimizers.parameters_of(o))
            or _as_text(self._sample()) != _as_text(self._samples)
        )

    def _sum_of_versions(self) -> int:
        return sum(weight._version for weight in self._weights.values())

    def _sample(self) -> list[torch.Tensor]:
        samples = (sample(weight, _VALUES_OF_EACH) for weight in self._sampled)
        return [values for values in samples if values is not None]


def _as_text(samples: list[torch.Tensor]) -> str:
    """Samples are compared as text, in which a NaN equals itself."""
    return repr([values.tolist() for values in samples])
