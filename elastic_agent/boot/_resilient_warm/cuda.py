"""Finds the import that initializes CUDA, which makes CUDA unusable in forked processes."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import contextmanager, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

_DRIVER = "libcuda.so.1"
_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED


def is_unusable_in_a_fork() -> bool:
    """Test CUDA in a forked child. This is conclusive, but can take seconds on a node with GPUs."""
    if (pid := os.fork()) == 0:
        is_unusable = False
        with suppress(Exception):
            is_unusable = sys.modules["torch"].cuda._is_in_bad_fork()
        with suppress(Exception):
            is_unusable |= ctypes.CDLL(_DRIVER).cuInit(0) == _NOT_INITIALIZED
        os._exit(is_unusable)
    return os.waitpid(pid, 0)[1] != 0


@contextmanager
def watched(on_initialized: Callable[[FrameType], None]) -> Iterator[None]:
    """Call `on_initialized` once, with the frame of the module whose own code initializes CUDA.

    A trace function checks CUDA whenever a module's code begins or ends, which slows every call.
    """
    driver = None
    with suppress(OSError):
        driver = ctypes.CDLL(_DRIVER)

    def check(frame: FrameType | None) -> None:
        if frame and _is_initialized(driver):
            sys.settrace(None)
            on_initialized(frame)

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_name != "<module>":
            return None
        check(frame.f_back)
        frame.f_trace_lines = False
        return in_module

    def in_module(frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            check(frame)
        return in_module

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


def _is_initialized(driver: Any) -> bool:
    """Ask torch and the driver, without initializing CUDA. torch's flag also covers ROCm."""
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        return True
    return bool(driver and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
