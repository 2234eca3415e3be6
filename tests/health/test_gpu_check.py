import asyncio
import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from elastic_agent.cli import check_gpus
from elastic_agent.cli.main import main as resilient
from elastic_agent.diagnosis import signatures
from elastic_agent.health import gpu_check
from elastic_agent.health.gpu_check import Device, check, multiply
from elastic_agent.health.nvml import Nvml, Unhealthy, open_nvml
from elastic_agent.process.command import run_command
from tests.support.cluster import BIN

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 4, 6, 9, 15
UNKNOWN_ERROR = 999
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
COMMAND = [BIN / "resilient", "check-gpus"]


@dataclass
class Gpu:
    prefix: str = "GPU"
    status: int = 0  # of every question about its memory
    ecc_errors: int = 0
    rows_remapped: int = 0
    remap_pending: int = 0
    remap_failed: int = 0
    retirement_pending: int = 0
    recovery_action: int = 0
    compute_mode: int = 0
    handle_status: int = 0  # when it is asked for by its number
    is_seen_by_cuda: bool = True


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

    def nvmlDeviceGetCount_v2(self, count):
        count[0] = len(self.gpus)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle[0] = index + 1
        return self.gpus[index].handle_status

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        current[0] = self.gpus[handle.value - 1].prefix == "MIG"
        return 0

    def nvmlDeviceGetComputeMode(self, handle, mode):
        mode[0] = self.gpus[handle.value - 1].compute_mode
        return 0

    def nvmlDeviceGetFieldValues(self, handle, count, fields):
        gpu = self.gpus[handle.value - 1]
        fields[0].value, fields[0].status = gpu.recovery_action, gpu.status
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


@pytest.fixture(autouse=True)
def every_gpu_is_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def devices_of(driver: Driver) -> list[Device]:
    return [Device(n, f"id{n}") for n, gpu in enumerate(driver.gpus) if gpu.is_seen_by_cuda]


def check_with(driver: Driver, compute=lambda device: None, **options) -> int:
    return check(Nvml(driver), lambda: devices_of(driver), compute, **options)


def raising(message):
    def compute(device):
        raise RuntimeError(message)

    return compute


def test_healthy_gpus_pass_and_each_one_computes():
    gpus = Gpu(), Gpu(rows_remapped=2), Gpu(status=NOT_SUPPORTED, recovery_action=7)
    gpus += (Gpu("MIG", status=2),)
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
        (Gpu(recovery_action=2), "Reboot the node"),
        (Gpu(recovery_action=99), "needs a recovery"),
        (Gpu(status=GPU_IS_LOST), "GPU is lost"),
        (Gpu(prefix="gone"), "cannot reach it"),
    ],
)
def test_a_bad_gpu_is_named_with_the_cause(gpu, cause):
    with pytest.raises(Unhealthy, match=rf"^GPU 1 \(GPU-id1\): .*{cause}"):
        check_with(Driver(Gpu(), gpu))


def test_a_cuda_error_is_reported_in_one_line():
    compute = raising("CUDA error: unknown error\nFor debugging consider...")
    with pytest.raises(Unhealthy, match=r"^GPU 0 \(GPU-id0\): CUDA error: unknown error$"):
        check_with(Driver(Gpu()), compute)


@pytest.mark.parametrize(
    ("gpu", "error"),
    [
        (Gpu(), "CUDA error: out of memory"),  # There is no room for a context.
        (Gpu(), "CUDA out of memory. Tried to allocate 20.00 MiB"),
        (Gpu(), "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        (Gpu(compute_mode=3), BUSY),
    ],
)
def test_a_gpu_that_others_use_is_not_broken_and_is_said_not_to_have_computed(gpu, error, capsys):
    assert check_with(Driver(gpu), raising(error)) == 1
    assert "GPU 0 did not compute" in capsys.readouterr().out


def test_being_in_use_excuses_no_fault():
    with pytest.raises(Unhealthy, match="busy or unavailable"):
        check_with(Driver(Gpu()), raising(BUSY))
    with pytest.raises(Unhealthy, match="ECC"):
        check_with(Driver(Gpu(ecc_errors=1)), raising("CUDA error: out of memory"))


@pytest.mark.parametrize(
    ("second", "visible", "problem"),
    [
        (Gpu(handle_status=GPU_IS_LOST), None, "cannot reach GPU 1 .*GPU is lost"),
        (Gpu(), None, "CUDA finds 1, and the driver has 2"),
        (Gpu(), "0,1", "CUDA finds 1, and CUDA_VISIBLE_DEVICES has 2"),
        (Gpu(), "GPU-id0, GPU-id1", "CUDA_VISIBLE_DEVICES has 2"),
        (Gpu(handle_status=NO_PERMISSION), None, None),
        (Gpu("MIG"), None, None),
        (Gpu(handle_status=GPU_IS_LOST), "0", None),
        (Gpu(), "0,-1,1", None),
        (Gpu(), "0,", None),
        (Gpu(), "MIG-id0,MIG-id1", None),
    ],
)
def test_a_gpu_that_cuda_does_not_find_is_missing_if_it_is_this_jobs(
    monkeypatch, second, visible, problem
):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    driver = Driver(Gpu(), replace(second, is_seen_by_cuda=False))
    with pytest.raises(Unhealthy, match=problem) if problem else contextlib.nullcontext():
        assert check_with(driver) == 1


def test_one_that_the_driver_does_not_know_either_is_missed_only_if_it_is_expected():
    assert check_with(Driver(Gpu()), expected=1) == 1
    with pytest.raises(Unhealthy, match="CUDA finds 1, and --expect has 2"):
        check_with(Driver(Gpu()), expected=2)


def test_a_node_without_a_gpu_or_a_driver_fails():
    with pytest.raises(Unhealthy, match="no GPU is visible"):
        check_with(Driver())
    with pytest.raises(Unhealthy, match="driver does not answer"):
        check_with(Driver(Gpu(), status=DRIVER_NOT_LOADED))
    with pytest.raises(Unhealthy, match="there is no NVIDIA driver"):
        open_nvml("libnot-installed.so.1")


@pytest.mark.parametrize(
    ("env", "flags", "error", "code", "said"),
    [
        ({}, [], None, 0, "2 GPUs passed."),
        ({"ROCR_VISIBLE_DEVICES": "0,1,2", "HIP_VISIBLE_DEVICES": "0,2"}, [], None, 0, "passed"),
        ({"ROCR_VISIBLE_DEVICES": "0,1,2"}, [], None, 1, "HIP finds 2, and ROCR_VISIBLE_DEVICES"),
        ({}, ["--expect", "8"], None, 1, "--expect has 8. Compare that with `amd-smi list`"),
        ({}, [], "HIP error: unspecified launch failure", 1, "GPU 0 (GPU-id0): HIP error"),
        ({}, [], "HIP out of memory. Tried to allocate 2 MiB", 0, "GPU 1 did not compute"),
    ],
)
def test_on_rocm_gpus_are_counted_and_compute(monkeypatch, capsys, env, flags, error, code, said):
    """A ROCm build of torch with two GPUs, on a machine that has no NVIDIA driver."""
    import torch

    def memory_of(device):
        if error:
            raise RuntimeError(error)
        return gpu_check._NEEDED_MEMORY, 0

    class OnTheProcessor(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:  # Half precision would take seconds here.
                return args[0]
            return function(*args, **(kwargs or {}))

    monkeypatch.setattr(torch, "version", SimpleNamespace(hip="7.1", cuda=None))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory_of)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=f"id{n}")
    )
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with OnTheProcessor():
        assert resilient(["check-gpus", *flags]) == code
    assert said in "".join(capsys.readouterr())


def test_the_computation_is_exact_and_notices_one_wrong_value():
    import torch

    class FlipsABit(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "matmul" in function.__name__ and result.dtype == torch.float16:
                result[5, 7] += 1
            return result

    multiply("cpu", size=64)
    with FlipsABit(), pytest.raises(Unhealthy, match="float16 has 1 wrong value") as failure:
        multiply("cpu", size=64)
    assert signatures.find([str(failure.value)]).is_conclusive


def test_the_command_fails_with_one_line_where_it_sees_no_gpu():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(COMMAND, env=hidden, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


def is_shared_with_other_jobs(*health_check):
    """Whether the failure of this command, as the agent quotes it, shows broken hardware."""
    problem = asyncio.run(run_command(health_check, limit=60))
    assert problem
    finding = signatures.find([problem])
    return bool(finding and finding.is_conclusive)


@pytest.mark.parametrize(
    ("driver", "error", "is_shared"),
    [
        (Driver(Gpu(ecc_errors=2)), None, True),
        (Driver(Gpu(remap_pending=1)), None, True),
        (Driver(Gpu(remap_failed=1)), None, True),
        (Driver(Gpu(retirement_pending=1)), None, True),
        (Driver(Gpu(recovery_action=1)), None, True),
        (Driver(Gpu(status=GPU_IS_LOST)), None, True),
        (Driver(Gpu(handle_status=GPU_IS_LOST)), None, True),
        (Driver(Gpu(handle_status=UNKNOWN_ERROR)), None, True),
        (Driver(Gpu()), "CUDA error: uncorrectable ECC error encountered", True),
        (Driver(Gpu()), "CUDA error: no kernel image is available for execution", False),
        (Driver(Gpu()), BUSY, False),
        (Driver(Gpu(), Gpu(is_seen_by_cuda=False)), None, False),
        (Driver(Gpu(), status=DRIVER_NOT_LOADED), None, False),
        (Driver(), None, False),
        (None, None, False),  # The driver is not installed.
    ],
)
def test_only_a_broken_gpu_is_shared_with_other_jobs(monkeypatch, capsys, driver, error, is_shared):
    def open_driver():
        return Nvml(driver) if driver else open_nvml("libnot-installed.so.1")

    monkeypatch.setattr(check_gpus, "open_driver", open_driver)
    monkeypatch.setattr(check_gpus, "visible_devices", lambda: devices_of(driver))
    monkeypatch.setattr(check_gpus, "multiply", raising(error) if error else lambda device: None)
    assert resilient(["check-gpus"]) == 1
    replay = ["sh", "-c", 'printf %s "$0"; exit 1', capsys.readouterr().err]
    assert is_shared_with_other_jobs(*replay) == is_shared


def test_a_missing_mount_is_not_shared_with_other_jobs(tmp_path):
    assert not is_shared_with_other_jobs("ls", str(tmp_path / "datasets"))


FULL_THEN_BROKEN = """
from elastic_agent.cli import check_gpus, main
from elastic_agent.health.gpu_check import Device, Rocm

def multiply(device):
    raise RuntimeError("out of memory" if device == "cuda:0" else "uncorrectable ECC error")

check_gpus.open_driver, check_gpus.multiply = Rocm, multiply
check_gpus.visible_devices = lambda: [Device(0, "a"), Device(1, "b")]
raise SystemExit(main.main(["check-gpus"]))
"""


def test_the_note_on_a_full_gpu_does_not_hide_a_broken_one(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert is_shared_with_other_jobs(sys.executable, "-c", FULL_THEN_BROKEN)
