"""Leaves the base weights of a PEFT model out of its snapshots, unless they have changed."""

from collections.abc import Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.tensors import is_dense
from elastic_agent.runtime.state import sharding


def is_peft(model: object) -> bool:
    return bool(getattr(model, "peft_config", None))


class ChangingWeights:
    """The adapters, the buffers, and whatever else is trained or has been changed.

    A frozen weight may still change: a callback moves an EMA adapter, or merges an adapter into
    the base. An edit through `.data` leaves no other trace than the values, so those are summed.
    Make this object before anything is loaded into the model.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        adapters = set(model.peft_config)
        self._sums = {
            name: _sum_of(parameter)
            for name, parameter in model.named_parameters()
            if not (parameter.requires_grad or adapters.intersection(name.split(".")))
        }

    def changed_base_weights(self) -> list[str]:
        """Return their names. The comparison waits for the GPU."""
        parameters = dict(self._model.named_parameters())
        differs = {
            name: (_sum_of(parameters[name]) != initial).any()
            for name, initial in self._sums.items()
            if name in parameters
        }
        return [name for name, has_changed in differs.items() if has_changed]

    def state_dict(self) -> dict[str, Any]:
        parameters = dict(self._model.named_parameters())
        unchanged = self._sums.keys() - self.changed_base_weights()
        left_out = {id(parameters[name]) for name in unchanged & parameters.keys()}
        return {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in self._model.state_dict(keep_vars=True).items()
            if id(value) not in left_out
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._model.load_state_dict(saved, strict=False)


def _sum_of(parameter: torch.Tensor) -> torch.Tensor:
    """Add up the bits, as integers. Of a quantized tensor subclass only the version is known."""
    values = sharding.local_of(parameter).data
    if not is_dense(values):
        return torch.tensor(parameter._version)
    as_bytes = values.contiguous().view(-1).view(torch.uint8)
    is_aligned = as_bytes.numel() % 8 == 0 and as_bytes.storage_offset() % 8 == 0
    return (as_bytes.view(torch.int64) if is_aligned else as_bytes).sum()
