"""A write that the disk refuses is not the script's error, whichever library reports it."""

import subprocess
import sys

import pytest

from tests.diagnosis.test_diagnose import fault_of, label
from tests.support.outputs import chained, traceback

# With a limit on the size of files, writes fail as on a full disk. Each traceback ends in a NUL.
SCRIPT = """
import resource, sys, traceback
import numpy, torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import save

weights = {"weight": torch.ones(1 << 18)}
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
for code in sys.argv[1:]:
    try:
        exec(code)
    except BaseException:
        print(traceback.format_exc(), end="\\0")
"""
WRITES = [
    "torch.save(weights, 'file')",
    "torch.save(1, '/dev/full')",
    "torch.save(weights, open('file', 'wb'))",
    "torch.save(weights, 'file', _use_new_zipfile_serialization=False)",
    "save_file(weights, 'file')",
    "numpy.save('file', weights['weight'].numpy())",
    "save(weights, checkpoint_id='folder')",
]


def test_the_errors_of_the_installed_libraries(tmp_path):
    line = [sys.executable, "-B", "-c", SCRIPT, *WRITES]  # The limit would cut .pyc files short.
    printed = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    # The last is rank 0's. `fault_of` is about rank 3, which would be its victim.
    errors = printed.replace("[0]", "[3]").replace("RANK 0", "RANK 3").split("\0")[:-1]
    labels = {write: label(fault_of(error)) for write, error in zip(WRITES, errors, strict=True)}
    assert labels == dict.fromkeys(WRITES, "crash")


@pytest.mark.parametrize(
    "stderr",
    [
        chained(
            "RuntimeError: [enforce fail at inline_container.cc:857] . PytorchStreamWriter failed "
            "writing file data/3: file write failed",
            "RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 704 vs 598",
        ),
        traceback("SafetensorError: I/O error: No space left on device (os error 28)"),
        traceback("SafetensorError: I/O error: Disk quota exceeded (os error 122)"),
        traceback(
            "SafetensorError: Error while serializing: IoError(Os { code: 28, kind: StorageFull, "
            'message: "No space left on device" })'
        ),
    ],
)
def test_those_of_other_releases_and_other_disks(stderr):
    assert label(fault_of(stderr)) == "crash"
