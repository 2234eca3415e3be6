"""Picks a few of a tensor's values, enough to tell it from another tensor."""

import math

import torch

from elastic_agent.runtime.checkpoints.tensors import is_dense
from elastic_agent.runtime.state import sharding


def sample(tensor: torch.Tensor, most: int) -> torch.Tensor | None:
    """Return a view of up to `most` values, spread over this rank's part of the tensor.

    The choice depends only on the shape and strides. Return None unless the tensor is dense.
    """
    tensor = sharding.local_of(tensor)
    if not is_dense(tensor):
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
