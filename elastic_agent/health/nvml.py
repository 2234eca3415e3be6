"""The queries that `gpu_check` makes to NVML, NVIDIA's management library."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rendezvous.util.text import counted

# From nvml.h.
_SUCCESS = 0
_NOT_SUPPORTED = 3
_NO_PERMISSION = 4
_NOT_FOUND = 6
_UNCORRECTED = 1  # nvmlMemoryErrorType_t
_VOLATILE = 0  # nvmlEccCounterType_t
_EXCLUSIVE_PROCESS = 3  # nvmlComputeMode_t
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
_RECOVERY_ACTIONS = {
    1: "Reset the GPU",
    2: "Reboot the node",
    3: "End its peer-to-peer traffic",
    4: "End all work on it, and reset it",
    5: "Recover its IMEX domain",
    6: "Reset its PCIe bus",
    7: "Reboot the system",
}


class Unhealthy(Exception):
    """A GPU or its driver has failed the check. The message is one line that says why."""


class _FieldValue(ctypes.Structure):
    """nvmlFieldValue_t, for a field whose value is an unsigned int."""

    _fields_ = (
        ("field", ctypes.c_uint),
        ("scope", ctypes.c_uint),
        ("timestamp", ctypes.c_longlong),
        ("latency", ctypes.c_longlong),
        ("type", ctypes.c_int),
        ("status", ctypes.c_int),
        ("value", ctypes.c_uint),
        ("rest_of_union", ctypes.c_uint),
    )


class Nvml:
    name, tool = "CUDA", "nvidia-smi -L"  # the compute library, and a command that lists GPUs
    device_lists = ("CUDA_VISIBLE_DEVICES",)  # variables that limit the GPUs, by precedence

    def __init__(self, library: Any) -> None:
        self._library = library

    @contextmanager
    def session(self) -> Iterator[None]:
        if (status := self._library.nvmlInit_v2()) != _SUCCESS:
            raise Unhealthy(f"the NVIDIA driver does not answer ({self._describe(status)})")
        try:
            yield
        finally:
            self._library.nvmlShutdown()

    def count_whole_gpus(self) -> int:
        """Count the GPUs that this process may use and MIG has not split. Raise if one is lost."""
        listed, whole = ctypes.c_uint(), 0
        self._ask("nvmlDeviceGetCount_v2", listed)
        for index in range(listed.value):
            handle, is_split, will_be_split = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint()
            status = self._library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle))
            if status == _SUCCESS:
                self._ask("nvmlDeviceGetMigMode", handle, is_split, will_be_split)
                whole += not is_split.value
            elif status != _NO_PERMISSION:  # A GPU without permission is another job's.
                raise Unhealthy(f"the driver cannot reach GPU {index} ({self._describe(status)})")
        return whole

    def inspect(self, uuid: str) -> None:
        """Raise `Unhealthy` if the driver knows of anything wrong with this device."""
        handle = self._handle(uuid)
        if handle is None:
            return
        errors = ctypes.c_ulonglong()
        self._ask("nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _VOLATILE, errors)
        correctable, uncorrectable, pending, failed, retiring = (ctypes.c_uint() for _ in range(5))
        self._ask("nvmlDeviceGetRemappedRows", handle, correctable, uncorrectable, pending, failed)
        self._ask("nvmlDeviceGetRetiredPagesPendingStatus", handle, retiring)
        if failed.value:
            raise Unhealthy("a faulty memory row could not be remapped. Replace the GPU")
        if errors.value:
            count = counted(errors.value, "uncorrectable ECC error")
            raise Unhealthy(f"{count} since the driver was loaded. Reset the GPU")
        if pending.value:
            raise Unhealthy("a faulty memory row waits to be remapped. Reset the GPU")
        if retiring.value:
            raise Unhealthy("a faulty memory page waits to be retired. Reset the GPU")

        action = _FieldValue(field=_RECOVERY_ACTION)
        # A driver older than this field may refuse the whole call, which is not a fault.
        status = self._library.nvmlDeviceGetFieldValues(handle, 1, ctypes.pointer(action))
        if status == action.status == _SUCCESS and action.value:
            fix = _RECOVERY_ACTIONS.get(action.value, "See `nvidia-smi -q`")
            raise Unhealthy(f"the driver says that it needs a recovery. {fix}")

    def is_exclusive(self, uuid: str) -> bool:
        """Whether only one process at a time may use this device."""
        mode = ctypes.c_int()
        if handle := self._handle(uuid):
            self._ask("nvmlDeviceGetComputeMode", handle, mode)
        return mode.value == _EXCLUSIVE_PROCESS

    def _handle(self, uuid: str) -> ctypes.c_void_p | None:
        """Return the device's handle, or None for a MIG instance, which has no memory counters."""
        handle, find = ctypes.c_void_p(), self._library.nvmlDeviceGetHandleByUUID
        status = find(f"GPU-{uuid}".encode(), ctypes.pointer(handle))
        if status == _SUCCESS:
            return handle
        mig_name = f"MIG-{uuid}".encode()
        if status == _NOT_FOUND and find(mig_name, ctypes.pointer(handle)) == _SUCCESS:
            return None
        raise Unhealthy(f"the driver cannot reach it ({self._describe(status)})")

    def _ask(self, name: str, *arguments: Any) -> None:
        """Call NVML to fill the ctypes numbers in `arguments`. They stay 0 if it cannot tell."""
        function = getattr(self._library, name, None)  # An older driver lacks the newer ones.
        if function is None:
            return
        status = function(
            *(a if isinstance(a, int | ctypes.c_void_p) else ctypes.pointer(a) for a in arguments)
        )
        if status not in (_SUCCESS, _NOT_SUPPORTED, _NO_PERMISSION):
            raise Unhealthy(f"{name} failed ({self._describe(status)})")

    def _describe(self, status: int) -> str:
        self._library.nvmlErrorString.restype = ctypes.c_char_p
        return f"NVML error {status}: {self._library.nvmlErrorString(status).decode()}"


def open_nvml(name: str = "libnvidia-ml.so.1") -> Nvml:
    try:
        return Nvml(ctypes.CDLL(name))
    except OSError:
        raise Unhealthy(
            f"there is no NVIDIA driver ({name} cannot be loaded). "
            "Install it, or give the container its GPUs"
        ) from None
