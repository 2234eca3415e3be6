"""Undoes the changes that `Optimizer.load_state_dict` makes to the state that it loads."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_kinds(optimizer: torch.optim.Optimizer) -> list[str]:
    """Return the parameters' dtypes and devices, which a new launch may have changed on purpose."""
    kinds = {(parameter.dtype, parameter.device) for parameter in parameters_of(optimizer)}
    return sorted({f"{dtype} on {device.type}" for dtype, device in kinds})


def kinds_in(objects: Mapping[str, Any]) -> dict[str, list[str]]:
    return {name: parameter_kinds(obj) for name, obj in objects.items() if is_standard(obj)}


def is_standard(obj: object) -> bool:
    """Whether `obj` is an optimizer with torch's own `state_dict`, which has its live tensors."""
    return (
        isinstance(obj, torch.optim.Optimizer)
        and type(obj).state_dict is torch.optim.Optimizer.state_dict
    )


def undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Undo `load_state_dict`'s cast of all state to its parameter's dtype and device.

    The cast would round the fp32 moments of bf16 weights, and turn counters into floats.
    """
    for _, state, key, tensor in _tensors(optimizer, saved):
        loaded = state[key]
        if (loaded.dtype, loaded.device) != (tensor.dtype, tensor.device):
            state[key] = tensor


def take_strides_of_parameters(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Give state that was saved without strides its parameter's, as a fused optimizer assumes."""
    for parameter, state, key, _ in _tensors(optimizer, saved):
        loaded = state[key]
        if loaded.shape == parameter.shape and loaded.stride() != parameter.stride():
            state[key] = torch.empty_like(parameter, dtype=loaded.dtype).copy_(loaded)


def _tensors(
    optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]
) -> Iterator[tuple[torch.Tensor, dict[str, Any], str, torch.Tensor]]:
    """For each saved tensor, yield its parameter, the live state, its key there, and the tensor."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        state = optimizer.state.get(parameter, {})
        for key, tensor in saved["state"].get(number, {}).items():
            if torch.is_tensor(tensor) and type(state.get(key)) is type(tensor):
                yield parameter, state, key, tensor
