"""Finds the GPU of this rank, and copies tensors from it.

That GPU need not be the current one, and in a new thread never is. A CUDA call there would make a
context on GPU 0, which costs that GPU hundreds of megabytes for each rank of the node.
"""

import functools
import itertools
from collections.abc import Iterable

import torch
import torch.distributed as dist

# torch hands out streams in turn from one pool for each priority. NCCL takes its own from the
# lowest or the highest, 0 and -3, and FSDP from -1. A copy on one of those would wait for their
# collectives.
_UNUSED_PRIORITY = -2
# For `torch.cuda.device`, which then does nothing.
NO_GPU = -1


def own_gpu(objects: Iterable[object]) -> int:
    """The one that the process group is bound to, or else one that the modules are on."""
    if dist.is_initialized() and (bound := getattr(dist.group.WORLD, "bound_device_id", None)):
        return int(bound.index) if bound.type == "cuda" else NO_GPU
    if not torch.cuda.is_initialized():
        return NO_GPU
    modules = (thing for thing in objects if isinstance(thing, torch.nn.Module))
    tensors = (
        t for module in modules for t in itertools.chain(module.parameters(), module.buffers())
    )
    used, current = {t.device.index for t in tensors if t.is_cuda}, torch.cuda.current_device()
    return current if current in used else min(used, default=current)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copy it on a side stream, beside the next step's kernels. All work on it must have ended."""
    if not tensor.is_cuda:
        return tensor.cpu()
    with torch.cuda.device(tensor.device), torch.cuda.stream(_copy_stream(tensor.device)):
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=_UNUSED_PRIORITY)
