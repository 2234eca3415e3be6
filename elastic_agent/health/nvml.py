"""The queries that `gpu_check` makes to NVML, NVIDIA's management library."""

import ctypes

from elastic_agent.monitor.meters.nvml import (
    LIBRARY,
    NO_PERMISSION,
    NOT_FOUND,
    SUCCESS,
    NvmlBinding,
    Unhealthy,
)
from rendezvous.util.text import counted

__all__ = ["Nvml", "Unhealthy", "open_nvml"]

# From nvml.h.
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


class Nvml(NvmlBinding):
    name, tool = "CUDA", "nvidia-smi -L"  # the compute library, and a command that lists GPUs
    device_lists = ("CUDA_VISIBLE_DEVICES",)  # variables that limit the GPUs, by precedence

    def count_whole_gpus(self) -> int:
        """Count the GPUs that this process may use and MIG has not split. Raise if one is lost."""
        listed, whole = ctypes.c_uint(), 0
        self._ask("nvmlDeviceGetCount_v2", listed)
        for index in range(listed.value):
            handle, is_split, will_be_split = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_uint()
            status = self._library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle))
            if status == SUCCESS:
                self._ask("nvmlDeviceGetMigMode", handle, is_split, will_be_split)
                whole += not is_split.value
            elif status != NO_PERMISSION:  # A GPU without permission is another job's.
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
        if status == action.status == SUCCESS and action.value:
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
        if status == SUCCESS:
            return handle
        mig_name = f"MIG-{uuid}".encode()
        if status == NOT_FOUND and find(mig_name, ctypes.pointer(handle)) == SUCCESS:
            return None
        raise Unhealthy(f"the driver cannot reach it ({self._describe(status)})")


def open_nvml(name: str = LIBRARY) -> Nvml:
    try:
        return Nvml(ctypes.CDLL(name))
    except OSError:
        raise Unhealthy(
            f"there is no NVIDIA driver ({name} cannot be loaded). "
            "Install it, or give the container its GPUs"
        ) from None
