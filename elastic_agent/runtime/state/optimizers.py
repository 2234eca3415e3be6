"""Loads an optimizer's state as it was, where `Optimizer.load_state_dict` alone would change it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_kinds(optimizer: torch.optim.Optimizer) -> list[str]:
    """The types and devices of its parameters, which a new launch may have changed on purpose."""
    kinds = {(parameter.dtype, parameter.device.type) for parameter in parameters_of(optimizer)}
    return sorted(f"{dtype} on {device}" for dtype, device in kinds)


def kinds_in(objects: Mapping[str, Any]) -> dict[str, list[str]]:
    return {name: parameter_kinds(obj) for name, obj in objects.items() if is_standard(obj)}


def is_standard(obj: object) -> bool:
    """Whether it is an optimizer whose `state_dict` is torch's own, and so has its live tensors."""
    return (
        isinstance(obj, torch.optim.Optimizer)
        and type(obj).state_dict is torch.optim.Optimizer.state_dict
    )


def undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Call this after `load_state_dict`, which gives all state its parameter's type and device.

    That would round fp32 moments of bf16 weights, for example, and turn counters into floats.
    """
    for _, state, key, tensor in _tensors(optimizer, saved):
        loaded = state[key]
        if (loaded.dtype, loaded.device) != (tensor.dtype, tensor.device):
            state[key] = tensor


def take_strides_of_parameters(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """For state that was read without its strides. A fused optimizer takes them to be alike."""
    for parameter, state, key, _ in _tensors(optimizer, saved):
        loaded = state[key]
        if loaded.shape == parameter.shape and loaded.stride() != parameter.stride():
            state[key] = torch.empty_like(parameter, dtype=loaded.dtype).copy_(loaded)


def _tensors(
    optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]
) -> Iterator[tuple[torch.Tensor, dict[str, Any], str, torch.Tensor]]:
    """Yield a parameter, its live state, a key of that, and the tensor that was saved there."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        state = optimizer.state.get(parameter, {})
        for key, tensor in saved["state"].get(number, {}).items():
            if torch.is_tensor(tensor) and type(state.get(key)) is type(tensor):
                yield parameter, state, key, tensor
