"""`check-gpus` and the kernel log, through CUDA's and NVML's own interfaces."""

import ctypes
import sys
import sysconfig
from pathlib import Path

import pytest

from elastic_agent.diagnosis import signatures
from tests.support.cluster import BIN, until
from tests.support.gpus import GPU, STANDIN, on


def check_gpus(cluster, **env):
    command = cluster.execute(BIN / "resilient", "check-gpus", env=env)
    return command.wait(), command.output


@on(STANDIN, GPU)
def test_a_healthy_gpu_passes(cluster, platform):
    assert check_gpus(cluster, CUDA_VISIBLE_DEVICES="0") == (0, "1 GPU passed.\n")


FILL = """
import time, torch
blocks, size = [], 1 << 30
while size >= 1 << 20:
    try:
        blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda:0"))
    except torch.OutOfMemoryError:
        size //= 2
print("it is full", flush=True)
time.sleep(999)
"""


@on(STANDIN, GPU)
def test_a_full_gpu_does_not_get_its_node_excluded(cluster, platform):
    cluster.env["CUDA_VISIBLE_DEVICES"] = "0"
    if "STANDIN_DIR" in cluster.env:
        Path(cluster.env["STANDIN_DIR"], "full-0").touch()
    else:
        cluster.execute(sys.executable, "-c", FILL).says("it is full")
    cluster.size = 1
    cluster.policy(health_check=["resilient", "check-gpus"])
    assert cluster.start("a").says("is excluded|has seat 0")[0] == "has seat 0"


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("fault", "env", "problem"),
    [
        ("lost-1", {}, "the driver cannot reach GPU 1 (NVML error 15: GPU is lost)"),
        ("lost-1", {"CUDA_VISIBLE_DEVICES": "0,1"}, "a GPU is missing: CUDA finds 1"),
        ("reset-0", {}, "needs a recovery. Reset the GPU"),
    ],
)
def test_a_gpu_that_has_vanished_or_needs_a_reset_fails(cluster, standin, fault, env, problem):
    standin.order(fault)
    code, output = check_gpus(cluster, STANDIN_DEVICES="2", **env)
    assert code == 1
    assert problem in output


WITH_ANOTHER_KERNEL_LOG = """
from elastic_agent.cli.main import main
from elastic_agent.health import kernel_log
kernel_log.PATH = "kmsg"
limit_to = kernel_log.KernelLog.limit_to
kernel_log.KernelLog.limit_to = lambda *how: (limit_to(*how), print("it knows its GPUs"))
raise SystemExit(main())
"""


@pytest.mark.nccl
def test_a_hang_is_put_down_to_an_xid_of_the_jobs_own_gpu_and_not_of_anothers(cluster, standin):
    cluster.size, kernel = 1, cluster.write("kmsg", "")
    cluster.policy(timeouts={"hang": 2}, warm_start=False)
    command = [
        sys.executable,
        "-uc",
        WITH_ANOTHER_KERNEL_LOG,
        "run",
        *map(str, cluster.arguments()),
    ]
    agent = cluster.execute(*command, env={"CUDA_VISIBLE_DEVICES": "2,3"})
    until(lambda: "it knows its GPUs" in agent.output)
    for round_, bus in enumerate(["a1", "a3"], start=1):
        [worker] = cluster.round(round_)
        with kernel.open("a") as file:
            file.write(f"4,1,1,-;NVRM: Xid (PCI:0000:{bus}:00): 119, Timeout waiting for GSP\n")
        cluster.order(worker, "import elastic_agent; elastic_agent.heartbeat()")
    assert agent.wait() == 200
    agent.says("round 1 ended: the gang hung")
    agent.says(r"is excluded .*hardware fault \(NVRM: Xid \(PCI:0000:a3:00\)")


# By their numbers in cudaError_t. Every other error is the script's.
CUDA_ERRORS = {
    "hardware": {214, 220},
    "widespread": {35, 46, 100, 102, 802, 803, 804, 805, 807},
    "ambiguous": {3, 53, 226, 700, 702, 714, 715, 716, 718, 719, 911, 999},
}


@pytest.mark.nccl
def test_every_error_of_the_real_cuda_library_has_its_class():
    [library] = Path(sysconfig.get_path("platlib")).glob("nvidia/cu*/lib/libcudart.so.*")
    describe = ctypes.CDLL(library).cudaGetErrorString
    describe.restype = ctypes.c_char_p
    found = {}
    for number in range(1, 1000):
        finding = signatures.find([f"RuntimeError: CUDA error: {describe(number).decode()}"])
        if finding and finding.label != "user_code":
            found.setdefault(finding.label, set()).add(number)
    assert found == CUDA_ERRORS
