"""Finds the GPU of this rank, and copies tensors from it.

That GPU need not be the current one, and in a new thread never is. A CUDA call there would make a
context on GPU 0, which costs that GPU hundreds of megabytes for each rank of the node.
"""

import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist

from elastic_agent.boot._resilient_probe import backends
from elastic_agent.runtime.notice import notice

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
    modules = (obj for obj in objects if isinstance(obj, torch.nn.Module))
    tensors = (t for module in modules for t in (*module.parameters(), *module.buffers()))
    used, current = {t.device.index for t in tensors if t.is_cuda}, torch.cuda.current_device()
    return current if current in used else min(used, default=current)


def copy_to_host(to: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copy it on a side stream, beside the next step's kernels. All work on it must have ended."""
    with torch.cuda.device(tensor.device), torch.cuda.stream(_copy_stream(tensor.device)):
        to.copy_(tensor)


class PinnedMemory:
    """Lets a GPU write straight to some memory, which is faster and does not hold up the CPU.

    Do not pin on the training thread: CUDA would raise a failure again at its next kernel.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._pinned: list[torch.Tensor] = []

    def pin(self, memories: Iterable[memoryview]) -> None:
        """Pin these in place of those before."""
        self.unpin()
        for memory in memories if self._gpu != NO_GPU else ():
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
            with torch.cuda.device(self._gpu):
                error = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), len(memory), 0)
            if int(error):
                notice(f"warning: snapshots are slower, as CUDA cannot pin their memory ({error}).")
                return
            self._pinned.append(tensor)

    def unpin(self) -> None:
        while self._pinned:
            tensor = self._pinned.pop()
            with torch.cuda.device(self._gpu):
                torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


def has_nccl_failed() -> bool:
    """NCCL's watchdog notes a failure before it aborts, which makes collectives return garbage."""
    return backends.nccl_failure(dist.distributed_c10d) is not None


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=_UNUSED_PRIORITY)
