"""Finds the GPU of this rank, and copies tensors from it.

The rank's GPU need not be the current device, and in a new thread never is. A CUDA call there would
make a context on GPU 0, which costs that GPU hundreds of megabytes for each rank of the node.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.boot._resilient_probe import backends

# torch hands out streams in turn from one pool for each priority. NCCL uses the pools 0 and -3, and
# FSDP uses -1. A copy on a stream from those pools could wait behind their collectives.
_UNUSED_PRIORITY = -2
# `torch.cuda.device` does nothing for this index.
NO_GPU = -1


def own_gpu(objects: Iterable[object]) -> int:
    """Return the GPU that the process group is bound to, or else one that the modules are on."""
    if dist.is_initialized() and (bound := getattr(dist.group.WORLD, "bound_device_id", None)):
        return int(bound.index) if bound.type == "cuda" else NO_GPU
    if not torch.cuda.is_initialized():
        return NO_GPU
    modules = (obj for obj in objects if isinstance(obj, torch.nn.Module))
    tensors = (t for module in modules for t in (*module.parameters(), *module.buffers()))
    used, current = {t.device.index for t in tensors if t.is_cuda}, torch.cuda.current_device()
    return current if current in used else min(used, default=current)


def pci_address(gpu: int) -> str | None:
    """Return a GPU's address as Linux writes it. Old releases of torch do not tell it."""
    found: Any = None if gpu == NO_GPU else torch.cuda.get_device_properties(gpu)
    if not hasattr(found, "pci_bus_id"):
        return None
    return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"


def copy_to_host(to: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copy on a side stream, beside the next step's kernels. All work on `tensor` must be over."""
    with torch.cuda.device(tensor.device), torch.cuda.stream(_copy_stream(tensor.device)):
        to.copy_(tensor)


class PinnedMemory:
    """Pins host memory, so that a GPU copies to it faster and without holding up the CPU.

    Do not pin on the training thread: CUDA would raise a failure again at its next kernel.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._pinned: list[torch.Tensor] = []

    def pin(self, memories: Iterable[memoryview]) -> None:
        """Pin `memories`, and unpin whatever was pinned before."""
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
    """NCCL's watchdog records a failure before its abort makes collectives return garbage."""
    return backends.nccl_failure(dist.distributed_c10d) is not None


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=_UNUSED_PRIORITY)
