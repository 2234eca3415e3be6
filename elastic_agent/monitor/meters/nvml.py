"""The binding to NVML, NVIDIA's management library. `health.nvml` adds the health queries."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LIBRARY = "libnvidia-ml.so.1"

# From nvml.h.
SUCCESS = 0
NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6

_MAX_PROCESSES = 1024  # on one GPU


class Unhealthy(Exception):
    """A GPU or its driver has failed. The message is one line that says why."""


class _Utilization(ctypes.Structure):
    """nvmlUtilization_t"""

    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _ProcessInfo(ctypes.Structure):
    """nvmlProcessInfo_v1_t"""

    _fields_ = (("pid", ctypes.c_uint), ("memory", ctypes.c_ulonglong))


class NvmlBinding:
    """Every method blocks, and all must be called within `session`. None makes a CUDA context."""

    def __init__(self, library: Any) -> None:
        self._library = library

    @contextmanager
    def session(self) -> Iterator[None]:
        if (status := self._library.nvmlInit_v2()) != SUCCESS:
            raise Unhealthy(f"the NVIDIA driver does not answer ({self._describe(status)})")
        try:
            yield
        finally:
            self._library.nvmlShutdown()

    def reachable_gpus(self) -> list[ctypes.c_void_p]:
        """Return the handles of all GPUs but those that are lost or that a cgroup denies us."""
        count, handles = ctypes.c_uint(), []
        self._ask("nvmlDeviceGetCount_v2", count)
        for index in range(count.value):
            handle = ctypes.c_void_p()
            status = self._library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle))
            if status == SUCCESS:
                handles.append(handle)
        return handles

    def utilization(self, handle: ctypes.c_void_p) -> tuple[int, int]:
        """Return the percent of time in which a kernel ran, and in which memory was accessed.

        Both cover the driver's last sample, of 1/6 to 1 s. With MIG, both are 0.
        """
        rates = _Utilization()
        self._ask("nvmlDeviceGetUtilizationRates", handle, rates)
        return rates.gpu, rates.memory

    def pids_on(self, handle: ctypes.c_void_p) -> set[int]:
        """Return the processes that have a context on a GPU. The ids may be the host's."""
        count, processes = ctypes.c_uint(_MAX_PROCESSES), (_ProcessInfo * _MAX_PROCESSES)()
        self._ask("nvmlDeviceGetComputeRunningProcesses", handle, count, processes)
        return {process.pid for process in processes[: count.value]} - {0}

    def _ask(self, name: str, *arguments: Any) -> None:
        """Call NVML to fill the ctypes numbers in `arguments`. They stay 0 if it cannot tell."""
        function = getattr(self._library, name, None)  # An older driver lacks the newer ones.
        if function is None:
            return
        status = function(
            *(a if isinstance(a, int | ctypes.c_void_p) else ctypes.pointer(a) for a in arguments)
        )
        if status not in (SUCCESS, NOT_SUPPORTED, NO_PERMISSION):
            raise Unhealthy(f"{name} failed ({self._describe(status)})")

    def _describe(self, status: int) -> str:
        self._library.nvmlErrorString.restype = ctypes.c_char_p
        return f"NVML error {status}: {self._library.nvmlErrorString(status).decode()}"
