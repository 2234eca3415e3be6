"""Where a test's NCCL runs: on real GPUs, or on the stand-in in `nccl/standin`."""

import glob
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

needs_gpu = pytest.mark.skipif(not glob.glob("/dev/nvidia[0-9]*"), reason="there is no GPU")
needs_concurrent_aborts = pytest.mark.skipif(
    tuple(map(int, metadata.version("torch").split(".")[:2])) >= (2, 16),
    reason="the newer NCCL backend aborts a group and its subgroups under one lock",
)

# The values of the `platform` fixture.
GLOO = pytest.param("gloo")
STANDIN = pytest.param("standin", marks=pytest.mark.nccl)
GPU = pytest.param("gpu", marks=[pytest.mark.gpu, needs_gpu])


def on(*platforms):
    """Run a test on each of them."""
    return pytest.mark.parametrize("platform", platforms, indirect=True)


def long(platform):
    return _marked(platform, pytest.mark.long)


def exhaustive(platform):
    return _marked(platform, pytest.mark.exhaustive)


def _marked(platform, mark):
    return pytest.param(*platform.values, marks=[*platform.marks, mark])


class StandIn:
    """One machine's devices. `standin.h` lists the faults that can be ordered."""

    def __init__(self, folder, devices=8):
        build = Path(sysconfig.get_path("platlib"), "cuda-standin")
        assert build.is_dir(), "this Python has no stand-in for CUDA. Run `make test-nccl`."
        folder.mkdir()
        self.folder = folder
        self.env = {
            "LD_PRELOAD": str(build / "libstandin.so"),
            "LD_LIBRARY_PATH": str(build),
            "PYTHONPATH": str(build),
            "STANDIN_DIR": str(folder),
            "STANDIN_DEVICES": str(devices),
        }

    def order(self, *faults):
        for fault in faults:
            (self.folder / fault).touch()
