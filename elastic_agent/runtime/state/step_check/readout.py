"""Brings tensors to the host without waiting for a GPU."""

import time
from collections.abc import Callable, Sequence

import torch

_LONGEST_POLL = 0.02


class Readout:
    """Create this in the training thread. Any thread may then call `wait`.

    The GPU sets a flag once it has made the copy. A CUDA event would not do: querying it in another
    thread could end the capture of a CUDA graph.
    """

    def __init__(self, on_gpus: Sequence[torch.Tensor]) -> None:
        self._sizes = [tensor.numel() for tensor in on_gpus]
        self._copy, self._flag = torch.zeros(0, device="cpu"), torch.ones((), device="cpu")
        if on_gpus:
            device = on_gpus[0].device
            flat = torch._C._nn.flatten_dense_tensors([tensor.to(device) for tensor in on_gpus])
            self._copy = flat.to("cpu", non_blocking=True)
            self._flag = torch.zeros((), device="cpu", pin_memory=True)
            self._flag.copy_(torch.ones((), device=device), non_blocking=True)

    def wait(self, is_cancelled: Callable[[], bool]) -> Sequence[torch.Tensor] | None:
        """Return the tensors, flattened. Return None if cancelled before the GPU has got there."""
        pause = 0.0001
        while not self._flag.tolist():
            if is_cancelled():
                return None
            time.sleep(pause := min(2 * pause, _LONGEST_POLL))
        return list(self._copy.split(self._sizes))
