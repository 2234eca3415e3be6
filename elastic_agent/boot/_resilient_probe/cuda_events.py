"""Lets the probe's thread query CUDA events without disturbing the script."""

from __future__ import annotations

import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def driver() -> Any:
    """NVIDIA's driver, or None on other GPUs."""
    import ctypes

    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def allow_queries(cuda: Any, device: Any) -> None:
    """Prepare the calling thread. `device` is a GPU on which the script already has a context."""
    _allow_queries_during_graph_capture()
    cuda.set_device(device)  # A query would otherwise make a context on GPU 0.


def allow_queries_on_any_gpu(torch: Any) -> None:
    """Like `allow_queries`, for events whose GPU is not known."""
    if not (torch.cuda.is_initialized() and driver()):
        return
    used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    if (device := next(used, None)) is not None:
        allow_queries(torch.cuda, device)


@functools.cache
def _allow_queries_during_graph_capture() -> None:
    """By default, a query from this thread would spoil a CUDA graph that another is capturing."""
    import ctypes

    mode = ctypes.c_int(_RELAXED)
    if status := driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode has failed with error {status}")
