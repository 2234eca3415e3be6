"""The health check that `resilient check-gpus` runs.

The check asks NVIDIA's driver about each visible device, and then has the device compute a known
result. `signatures.txt` lists the messages that prove broken hardware, so change them together.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from elastic_agent.health.nvml import Nvml, Unhealthy, open_nvml
from rendezvous.util.text import counted

# The free memory needed by the matrices and by cuBLAS, whose out-of-memory errors are obscure.
_NEEDED_MEMORY = 512 << 20
_NAMES_A_GPU = re.compile(r"\s*([0-9]|GPU-)")


class Device(NamedTuple):
    number: int  # as CUDA counts the visible devices
    uuid: str


class Rocm:
    """AMD's driver, with the interface of `Nvml`. It is never queried, so it reports nothing."""

    name, tool = "HIP", "amd-smi list"
    device_lists = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def count_whole_gpus(self) -> int:
        return 0

    def inspect(self, uuid: str) -> None:
        pass

    def is_exclusive(self, uuid: str) -> bool:
        return False


Driver = Nvml | Rocm


def open_driver() -> Driver:
    """Return the driver that this build of torch uses."""
    import torch

    return Rocm() if torch.version.hip else open_nvml()


def check(
    driver: Driver,
    find_devices: Callable[[], Sequence[Device]],
    compute: Callable[[str], None],
    *,
    expected: int = 0,
) -> int:
    """Return how many devices were checked, or raise `Unhealthy` for the first bad one."""
    with driver.session():
        known, source = _known_gpus(driver)
        with _blaming(f"{driver.name} does not start"):
            devices = find_devices()
        if not devices:
            raise Unhealthy(
                f"no GPU is visible. Check {driver.device_lists[0]} and the container's GPUs"
            )
        for count, who in ((expected, "--expect"), (known, source)):
            if len(devices) < count:
                raise Unhealthy(
                    f"a GPU is missing: {driver.name} finds {len(devices)}, and {who} has {count}. "
                    f"Compare that with `{driver.tool}`"
                )
        for device in devices:
            with _blaming(f"GPU {device.number} (GPU-{device.uuid})"):
                driver.inspect(device.uuid)
                _compute_unless_in_use(driver, device, compute)
    return len(devices)


def _known_gpus(driver: Driver) -> tuple[int, str]:
    """Return how many GPUs CUDA should find, and who says so. CUDA silently omits a lost one."""
    variable = next((name for name in driver.device_lists if name in os.environ), None)
    if variable is None:
        return driver.count_whole_gpus(), "the driver"
    # CUDA stops at an entry such as -1, and does not show a process every MIG instance.
    entries = itertools.takewhile(_NAMES_A_GPU.match, os.environ[variable].split(","))
    return len(list(entries)), variable


def _compute_unless_in_use(driver: Driver, device: Device, compute: Callable[[str], None]) -> None:
    """Compute on the device. One that is in use, as by surviving workers, does not fail."""
    try:
        compute(f"cuda:{device.number}")
    except RuntimeError as error:
        is_full = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
        is_taken = "busy or unavailable" in str(error) and driver.is_exclusive(device.uuid)
        if not (is_full or is_taken):
            raise
        why = "its memory is full" if is_full else "another process has it to itself"
        note = f"GPU {device.number} did not compute, as {why}. The driver knows of no fault."
        # The agent reads only the last line of output, so this must not follow a later GPU's error.
        print(note, flush=True)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (Unhealthy, RuntimeError) as error:  # torch raises the latter for every CUDA error
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        raise Unhealthy(f"{what}: {first_line}") from None


def visible_devices() -> list[Device]:
    import torch

    if not (torch.version.cuda or torch.version.hip):
        raise Unhealthy(f"torch {torch.__version__} is built without it. Install a CUDA build")
    torch.cuda.init()  # Before this, torch takes the count from NVML and not from CUDA.
    # Identify devices by UUID, because NVML numbers all of a node's devices, in another order.
    return [
        Device(number, str(torch.cuda.get_device_properties(number).uuid))
        for number in range(torch.cuda.device_count())
    ]


def multiply(device: str, size: int = 1024) -> None:
    """Have `device` multiply two matrices, and compare its result with the CPU's."""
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
