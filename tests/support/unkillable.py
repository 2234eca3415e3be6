"""A process that outlives SIGKILL, as one does that is stuck in a GPU driver."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

_PTRACE_SEIZE = 0x4206
_PTRACE_O_TRACEEXIT = 0x40

# A tracee stops on its way out, and its parent is not told of its end before its tracer has looked.
_TRACER = f"""
import ctypes, os, sys
arguments = {_PTRACE_SEIZE}, int(sys.argv[1]), 0, {_PTRACE_O_TRACEEXIT}
libc = ctypes.CDLL(None, use_errno=True)
failed = libc.ptrace(*map(ctypes.c_long, arguments))
print(os.strerror(ctypes.get_errno()) if failed else "seized", flush=True)
sys.stdin.read()
"""


@contextmanager
def unkillable(pid):
    """No signal ends `pid` until the block is left. Skips the test where tracing is forbidden."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _TRACER, str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as tracer:
        if (answer := tracer.stdout.readline().strip()) != "seized":
            pytest.skip(f"cannot trace another process here: {answer}")
        yield
