"""Picks a few of a tensor's values, which are enough to tell it from another."""

import math

import torch

from elastic_agent.runtime.state import sharding


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor | None:
    """Return a view of at most so many values, spread over all of this rank's part of the tensor.

    Which they are depends only on its shape and strides. Return None if it is no plain tensor.
    """
    tensor = sharding.local_of(tensor)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return None
    tensor = tensor.detach()
    if (count := tensor.numel()) <= most:
        return tensor
    if tensor.is_contiguous():
        # An odd step does not keep landing in one column of a batch whose rows are a power of two.
        step = math.ceil(count / most) | 1
        return tensor.as_strided([math.ceil(count / step)], [step])
    for dim, length in sorted(enumerate(tensor.shape), key=lambda pair: -pair[1]):
        step = min(length, math.ceil(tensor.numel() / most))
        tensor = tensor[(slice(None),) * dim + (slice(None, None, step),)]
    return tensor
