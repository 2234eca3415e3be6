"""Fingerprints a batch by a sample of its values."""

import ctypes
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
import xxhash

from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.state.sampling import sample

_MAX_VALUES = 256  # of a tensor
_SMALL_BYTES = 2**14  # Up to this size, a full copy is quicker than sampling.
_MAX_ITEMS = 16  # of a container
_MAX_DEPTH = 5


class BatchSample:
    """Copies a sample at once, because the training step may change the batch in place."""

    def __init__(self, batch: object) -> None:
        self._values: list[Any] = []
        self._is_readable = True
        self._add(batch, 0)

    def digest(self) -> str | None:
        """Return None if the batch has a part that cannot be read. This waits for the GPU."""
        if not self._is_readable:
            return None
        digest = xxhash.xxh3_64()
        for value in self._values:
            if isinstance(value, torch.Tensor):
                on_cpu = value.cpu()
                digest.update(bytes_of(on_cpu))
            else:
                digest.update(value if isinstance(value, bytes) else repr(value).encode())
        return digest.hexdigest()

    def _add(self, value: Any, depth: int) -> None:
        if _is_small(value):
            self._values.append(ctypes.string_at(value.data_ptr(), value.nbytes))
        elif torch.is_tensor(value) and (values := sample(value, _MAX_VALUES)) is not None:
            self._values += [value.shape, values.clone(memory_format=torch.contiguous_format)]
        elif isinstance(value, int | float | str | bytes | None):
            self._values.append(value)
        elif type(value).__module__ == "numpy" and hasattr(value, "flat"):
            self._add(value.flat[:: value.size // _MAX_ITEMS + 1].tolist(), depth + 1)
        elif depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
            items = value.values() if isinstance(value, Mapping) else value
            for item in islice(items, _MAX_ITEMS):
                self._add(item, depth + 1)
        elif depth < _MAX_DEPTH and getattr(value, "__dict__", None):
            self._add(vars(value), depth + 1)
        else:
            self._is_readable = False


def _is_small(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    return bool(is_plain and value.nbytes <= _SMALL_BYTES and value.is_contiguous())
