"""Converts our extra state into plain data for a framework's own checkpoints.

The framework must still load them without this package, with `weights_only=True`, on any device.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

# Lightning gathers all ranks' state in one file, so this limit keeps out copies of the weights.
_MAX_TENSOR_BYTES = 2**20
_ON_DEVICE = "__on_device__"
_SCALARS = (int, float, str, bytes, bool, type(None))


class _Converter:
    def __init__(self) -> None:
        self._tensor_bytes = 0

    def convert(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self.convert, value))
        if isinstance(value, dict):
            return {self.convert(key): self.convert(item) for key, item in value.items()}
        if type(value) is not torch.Tensor:
            raise ValueError(f"a {type(value).__name__} is not plain data")
        self._tensor_bytes += value.nbytes
        if self._tensor_bytes > _MAX_TENSOR_BYTES:
            raise ValueError("the tensors are too large")
        on_cpu = value.detach().to("cpu", copy=True)
        return on_cpu if value.is_cpu else {_ON_DEVICE: on_cpu}


def to_portable(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out each part that cannot be converted, and list its name under `left_out`."""
    converted = {}
    for name, part in parts.items():
        with contextlib.suppress(ValueError):
            converted[name] = _Converter().convert(part)
    return converted | {"left_out": sorted(parts.keys() - converted.keys())}


def from_portable(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(from_portable(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    if _ON_DEVICE in value:
        return value[_ON_DEVICE].to(device)
    return {key: from_portable(item, device) for key, item in value.items()}
