"""A health check for NVIDIA GPUs: `resilient check-gpus`, or `python -m elastic_agent.gpu_check`.

It asks the driver about each visible device, and then has the device compute a known result.
"""

import argparse
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rendezvous.text import counted, printable

# From nvml.h.
_SUCCESS = 0
_CANNOT_TELL = (3, 4)  # NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION
_NOT_FOUND = 6
_UNCORRECTED = 1  # nvmlMemoryErrorType_t
_VOLATILE = 0  # nvmlEccCounterType_t


class Unhealthy(Exception):
    """Its message is one line that says why."""


class Device(NamedTuple):
    number: int  # as CUDA counts the visible devices
    uuid: str


class Nvml:
    """The few questions that we put to NVIDIA's management library."""

    def __init__(self, library: Any) -> None:
        self._library = library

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

    @contextmanager
    def session(self) -> Iterator[None]:
        if (status := self._library.nvmlInit_v2()) != _SUCCESS:
            raise Unhealthy(f"the NVIDIA driver does not answer ({self._describe(status)})")
        try:
            yield
        finally:
            self._library.nvmlShutdown()

    def _handle(self, uuid: str) -> ctypes.c_void_p | None:
        """None for a MIG instance, which has no memory counters of its own."""
        handle, find = ctypes.c_void_p(), self._library.nvmlDeviceGetHandleByUUID
        status = find(f"GPU-{uuid}".encode(), ctypes.pointer(handle))
        if status == _SUCCESS:
            return handle
        if (
            status == _NOT_FOUND
            and find(f"MIG-{uuid}".encode(), ctypes.pointer(handle)) == _SUCCESS
        ):
            return None
        raise Unhealthy(f"the driver cannot reach it ({self._describe(status)})")

    def _ask(self, name: str, handle: ctypes.c_void_p, *arguments: Any) -> None:
        """Fill in the ctypes values among `arguments`. They stay 0 if this GPU cannot tell."""
        function = getattr(self._library, name, None)  # An older driver lacks the newer ones.
        if function is None:
            return
        status = function(
            handle, *(a if isinstance(a, int) else ctypes.pointer(a) for a in arguments)
        )
        if status != _SUCCESS and status not in _CANNOT_TELL:
            raise Unhealthy(f"{name} failed ({self._describe(status)})")

    def _describe(self, status: int) -> str:
        self._library.nvmlErrorString.restype = ctypes.c_char_p
        return f"NVML error {status}: {self._library.nvmlErrorString(status).decode()}"


def check(
    nvml: Nvml, find_devices: Callable[[], Sequence[Device]], compute: Callable[[str], None]
) -> int:
    """Return how many devices were checked, or raise `Unhealthy` for the first bad one."""
    with nvml.session():
        with _blaming("CUDA does not start"):
            devices = find_devices()
        if not devices:
            raise Unhealthy(
                "no GPU is visible. Check CUDA_VISIBLE_DEVICES and the container's GPUs"
            )
        for device in devices:
            with _blaming(f"GPU {device.number} (GPU-{device.uuid})"):
                nvml.inspect(device.uuid)
                compute(f"cuda:{device.number}")
    return len(devices)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (Unhealthy, RuntimeError) as error:  # torch raises the latter for every CUDA error
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        raise Unhealthy(f"{what}: {first_line}") from None


def visible_devices() -> list[Device]:
    import torch

    if torch.version.cuda is None:
        raise Unhealthy(f"torch {torch.__version__} is built without it. Install a CUDA build")
    # Found by UUID, as NVML numbers all of a node's devices, and in another order.
    return [
        Device(number, str(torch.cuda.get_device_properties(number).uuid))
        for number in range(torch.cuda.device_count())
    ]


def multiply(device: str, size: int = 1024) -> None:
    """Have `device` multiply two matrices, and compare its result with the processor's."""
    import torch

    # Every partial sum is an integer of at most `size`, which even float16 holds exactly.
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), generator=generator).float()
    expected = left @ right
    for dtype in (torch.float32, torch.float16):  # Half precision runs on the tensor cores.
        result = (left.to(device, dtype) @ right.to(device, dtype)).float().cpu()
        if wrong := int((result != expected).sum()):
            raise Unhealthy(f"a matrix product in {dtype} has {counted(wrong, 'wrong value')}")


def open_nvml(name: str = "libnvidia-ml.so.1") -> Nvml:
    try:
        return Nvml(ctypes.CDLL(name))
    except OSError:
        raise Unhealthy(
            f"there is no NVIDIA driver ({name} cannot be loaded). "
            "Install it, or give the container its GPUs"
        ) from None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check each visible GPU: the driver's record of memory faults, and a small computation. "
        "Exits 1 if one is unhealthy, or if there is none. Meant for a policy's health_check."
    )


def run(args: argparse.Namespace) -> int:
    try:
        count = check(open_nvml(), visible_devices, multiply)
    except Unhealthy as error:
        print(printable(f"{error}."), file=sys.stderr)
        return 1
    print(f"{counted(count, 'GPU')} passed.")
    return 0


if __name__ == "__main__":
    command_line = argparse.ArgumentParser(prog="python -m elastic_agent.gpu_check")
    configure(command_line)
    sys.exit(run(command_line.parse_args()))
