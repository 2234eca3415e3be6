"""Lets a background thread query CUDA events without disturbing the script."""

from __future__ import annotations

import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# CU_STREAM_CAPTURE_MODE_RELAXED. In the default mode, a thread's query would spoil a CUDA graph
# that another thread is capturing.
RELAXED = 2


@functools.cache
def driver() -> Any:
    """NVIDIA's driver, or None on other GPUs."""
    import ctypes

    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def exchange_capture_mode(mode: int) -> int:
    """Set the calling thread's mode, and return the one before. This needs NVIDIA's driver."""
    import ctypes

    exchanged = ctypes.c_int(mode)
    if status := driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(exchanged)):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode has failed with error {status}")
    return exchanged.value


def allow_queries(cuda: Any, device: Any) -> None:
    """Prepare the calling thread. `device` is a GPU on which the script already has a context."""
    exchange_capture_mode(RELAXED)
    cuda.set_device(device)  # A query would otherwise make a context on GPU 0.


def use_scripts_gpu(torch: Any) -> bool:
    """Call `allow_queries` with the script's GPU. Return False if the script has used none."""
    if not (torch.cuda.is_initialized() and driver()):
        return False
    # Many scripts also have a stray context on GPU 0, so take the last one.
    used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    if (device := max(used, default=None)) is not None:
        allow_queries(torch.cuda, device)
    return device is not None


class Marker:
    """Shows that the GPU stands still outside any collective, as in a kernel that never ends."""

    def __init__(self) -> None:
        self._place: object = None
        self._event: Any = None

    def is_unreached(self, torch: Any, place: object) -> bool:
        """Whether the GPU has yet to finish the work that it had at the previous call.

        CUDA is only called once the script has been found twice in a row at the same `place`.
        """
        if place != self._place:
            self._place, self._event = place, None
        elif use_scripts_gpu(torch):
            if self._event is not None and not self._event.query():
                return True
            self._event = torch.cuda.default_stream().record_event()
        return False
