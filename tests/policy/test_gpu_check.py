import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from elastic_agent.gpu_check import Device, Nvml, Unhealthy, check, multiply, open_nvml

NOT_SUPPORTED, NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 6, 9, 15
COMMAND = [sys.executable, "-m", "elastic_agent.gpu_check"]


@dataclass
class Gpu:
    prefix: str = "GPU"
    status: int = 0  # of every question about its memory
    ecc_errors: int = 0
    rows_remapped: int = 0
    remap_pending: int = 0
    remap_failed: int = 0
    retirement_pending: int = 0


class Driver:
    """Stands in for libnvidia-ml.so.1, with its calling conventions."""

    def __init__(self, *gpus: Gpu, status: int = 0) -> None:
        self.gpus = gpus
        self.nvmlInit_v2 = lambda: status
        self.nvmlShutdown = lambda: 0
        self.nvmlErrorString = lambda status: b"GPU is lost" if status == GPU_IS_LOST else b"?"

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        names = [f"{gpu.prefix}-id{number}".encode() for number, gpu in enumerate(self.gpus)]
        if uuid not in names:
            return NOT_FOUND
        handle[0] = names.index(uuid) + 1
        return 0

    def nvmlDeviceGetTotalEccErrors(self, handle, error_type, counter_type, count):
        gpu = self.gpus[handle.value - 1]
        # Corrected errors, and those from before the last reset, are no reason to worry.
        count[0] = gpu.ecc_errors if (error_type, counter_type) == (1, 0) else 99
        return gpu.status

    def nvmlDeviceGetRemappedRows(self, handle, correctable, uncorrectable, pending, failed):
        gpu = self.gpus[handle.value - 1]
        correctable[0] = uncorrectable[0] = gpu.rows_remapped
        pending[0], failed[0] = gpu.remap_pending, gpu.remap_failed
        return gpu.status

    def nvmlDeviceGetRetiredPagesPendingStatus(self, handle, pending):
        gpu = self.gpus[handle.value - 1]
        pending[0] = gpu.retirement_pending
        return gpu.status


def check_with(driver: Driver, compute=lambda device: None) -> int:
    devices = [Device(number, f"id{number}") for number in range(len(driver.gpus))]
    return check(Nvml(driver), lambda: devices, compute)


def test_healthy_gpus_pass_and_each_one_computes():
    gpus = Gpu(), Gpu(rows_remapped=2), Gpu(status=NOT_SUPPORTED), Gpu("MIG", status=2)
    computed = []
    assert check_with(Driver(*gpus), computed.append) == 4
    assert computed == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]


def test_an_older_driver_is_not_asked_what_it_does_not_know():
    driver = Driver(Gpu(remap_pending=1))
    driver.nvmlDeviceGetRemappedRows = None
    assert check_with(driver) == 1


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        (Gpu(ecc_errors=2), "2 uncorrectable ECC errors"),
        (Gpu(remap_pending=1), "waits to be remapped"),
        (Gpu(remap_failed=1), "could not be remapped"),
        (Gpu(retirement_pending=1), "waits to be retired"),
        (Gpu(status=GPU_IS_LOST), "GPU is lost"),
        (Gpu(prefix="gone"), "cannot reach it"),
    ],
)
def test_a_bad_gpu_is_named_with_the_cause(gpu, cause):
    with pytest.raises(Unhealthy, match=rf"^GPU 1 \(GPU-id1\): .*{cause}"):
        check_with(Driver(Gpu(), gpu))


def test_a_cuda_error_is_reported_in_one_line():
    def compute(device):
        raise RuntimeError("CUDA error: unknown error\nFor debugging consider...")

    with pytest.raises(Unhealthy, match=r"^GPU 0 \(GPU-id0\): CUDA error: unknown error$"):
        check_with(Driver(Gpu()), compute)


def test_a_node_without_a_gpu_or_a_driver_fails():
    with pytest.raises(Unhealthy, match="no GPU is visible"):
        check_with(Driver())
    with pytest.raises(Unhealthy, match="driver does not answer"):
        check_with(Driver(Gpu(), status=DRIVER_NOT_LOADED))
    with pytest.raises(Unhealthy, match="there is no NVIDIA driver"):
        open_nvml("libnot-installed.so.1")


def test_the_computation_is_exact_and_notices_one_wrong_value():
    import torch

    class FlipsABit(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "matmul" in function.__name__ and result.dtype == torch.float16:
                result[5, 7] += 1
            return result

    multiply("cpu", size=64)
    with FlipsABit(), pytest.raises(Unhealthy, match="float16 has 1 wrong value"):
        multiply("cpu", size=64)


def test_the_command_fails_with_one_line_where_it_sees_no_gpu():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(COMMAND, env=hidden, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


@pytest.mark.gpu
def test_a_real_gpu_passes():
    import torch

    if not torch.cuda.device_count():
        pytest.skip("there is no GPU")
    result = subprocess.run(COMMAND, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
