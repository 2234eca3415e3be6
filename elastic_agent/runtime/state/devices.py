"""Finds the GPU of this rank, and pins host memory for it.

The rank's GPU need not be the current device, and in a new thread never is. A CUDA call there would
make a context on GPU 0, which costs that GPU hundreds of megabytes for each rank of the node.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.boot._resilient_probe import backends, cuda_events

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


def record_event(device: torch.device) -> Any:
    # A thread that waits for a blocking event sleeps, where it would otherwise spin.
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    return torch.cuda.current_stream(device).record_event(event)


@contextlib.contextmanager
def reading_events(device: torch.device) -> Iterator[None]:
    """Let this thread query and await a GPU's events, even while the script captures a graph."""
    with torch.cuda.device(device), contextlib.ExitStack() as stack:
        if cuda_events.driver():
            earlier = cuda_events.exchange_capture_mode(cuda_events.RELAXED)
            stack.callback(cuda_events.exchange_capture_mode, earlier)
        yield


class PinnedMemory:
    """Pins host memory, so that a GPU copies to it faster and without holding up the CPU.

    Do not pin on the training thread: CUDA would raise a failure again at its next kernel. But make
    that thread wait, because pinning would end a capture of a CUDA graph that it had begun.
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
