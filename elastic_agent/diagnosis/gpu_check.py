"""The health check for NVIDIA GPUs that `resilient check-gpus` runs.

It asks the driver about each visible device, and then has the device compute a known result.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from elastic_agent.diagnosis.nvml import Nvml, Unhealthy
from rendezvous.util.text import counted

# For the matrices and for cuBLAS, which fails in ways of its own when it lacks memory.
_NEEDED_MEMORY = 512 << 20
_NAMES_A_GPU = re.compile(r"\s*([0-9]|GPU-)")


class Device(NamedTuple):
    number: int  # as CUDA counts the visible devices
    uuid: str


def check(
    nvml: Nvml,
    find_devices: Callable[[], Sequence[Device]],
    compute: Callable[[str], None],
    *,
    expected: int = 0,
) -> int:
    """Return how many devices were checked, or raise `Unhealthy` for the first bad one."""
    with nvml.session():
        known, source = _known_gpus(nvml)
        with _blaming("CUDA does not start"):
            devices = find_devices()
        if not devices:
            raise Unhealthy(
                "no GPU is visible. Check CUDA_VISIBLE_DEVICES and the container's GPUs"
            )
        for count, who in ((expected, "--expect"), (known, source)):
            if len(devices) < count:
                raise Unhealthy(
                    f"a GPU is missing: CUDA finds {len(devices)}, and {who} has {count}. "
                    "Compare that with `nvidia-smi -L`"
                )
        for device in devices:
            with _blaming(f"GPU {device.number} (GPU-{device.uuid})"):
                nvml.inspect(device.uuid)
                _compute_unless_in_use(nvml, device, compute)
    return len(devices)


def _known_gpus(nvml: Nvml) -> tuple[int, str]:
    """Return how many GPUs CUDA should find, and who says so. CUDA silently omits a lost one."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return nvml.count_whole_gpus(), "the driver"
    # CUDA stops at an entry such as -1, and does not show a process every MIG instance.
    entries = itertools.takewhile(_NAMES_A_GPU.match, listed.split(","))
    return len(list(entries)), "CUDA_VISIBLE_DEVICES"


def _compute_unless_in_use(nvml: Nvml, device: Device, compute: Callable[[str], None]) -> None:
    """Compute on the device, but do not fail it for being in use, as by a job's survivors."""
    try:
        compute(f"cuda:{device.number}")
    except RuntimeError as error:
        is_full = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
        is_taken = "busy or unavailable" in str(error) and nvml.is_exclusive(device.uuid)
        if not (is_full or is_taken):
            raise
        why = "its memory is full" if is_full else "another process has it to itself"
        print(f"GPU {device.number} did not compute, as {why}. The driver knows of no fault.")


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
    torch.cuda.init()  # Before this, torch takes the count from NVML and not from CUDA.
    # Found by UUID, as NVML numbers all of a node's devices, and in another order.
    return [
        Device(number, str(torch.cuda.get_device_properties(number).uuid))
        for number in range(torch.cuda.device_count())
    ]


def multiply(device: str, size: int = 1024) -> None:
    """Have `device` multiply two matrices, and compare its result with the processor's."""
    import torch

    if device != "cpu" and torch.cuda.mem_get_info(device)[0] < _NEEDED_MEMORY:
        raise torch.OutOfMemoryError("out of memory")
    # Every partial sum is an integer of at most `size`, which even float16 holds exactly.
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), generator=generator).float()
    expected = left @ right
    for dtype in (torch.float32, torch.float16):  # Half precision runs on the tensor cores.
        result = (left.to(device, dtype) @ right.to(device, dtype)).float().cpu()
        if wrong := int((result != expected).sum()):
            raise Unhealthy(f"a matrix product in {dtype} has {counted(wrong, 'wrong value')}")
