"""Brings scalars to the host without waiting for a GPU."""

import time
from collections.abc import Callable, Sequence

import torch

_NOT_YET = -1.234567890123e-300  # No sum or norm of a model's values is this number.
_LONGEST_POLL = 0.02


class Readout:
    """Create this in the training thread. Any thread may then call the methods.

    The host watches the copy's destination. A CUDA event would not do: querying it in another
    thread could end the capture of a CUDA graph.
    """

    def __init__(self, scalars: Sequence[torch.Tensor]) -> None:
        self._scalars = [scalar if scalar.is_cpu else None for scalar in scalars]
        self._copied: torch.Tensor | None = None
        if on_gpus := [scalar for scalar in scalars if not scalar.is_cpu]:
            device = on_gpus[0].device
            stacked = torch.stack([s if s.device == device else s.to(device) for s in on_gpus])
            self._copied = torch.full(
                stacked.shape, _NOT_YET, dtype=torch.float64, device="cpu", pin_memory=True
            )
            self._copied.copy_(stacked, non_blocking=True)

    def values(self) -> list[float] | None:
        """Return the values, or None if the GPU has not got that far."""
        copied = [] if self._copied is None else self._copied.tolist()
        if _NOT_YET in copied:
            return None
        from_gpus = iter(copied)
        return [next(from_gpus) if one is None else one.item() for one in self._scalars]

    def wait(self, is_cancelled: Callable[[], bool]) -> list[float] | None:
        pause = 0.0001
        while (values := self.values()) is None and not is_cancelled():
            time.sleep(pause := min(2 * pause, _LONGEST_POLL))
        return values
