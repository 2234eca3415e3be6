"""Settings for every Python process that a test starts."""

import atexit
import contextlib
import gc
import os
import time


def set_up():
    # Most of the tests' time goes on processes that import torch and soon end, and up to half of
    # that on garbage collection. So the first collection comes after the half a million objects
    # that torch makes, and those at the exit have nothing to go through. Triton's bindings report
    # those objects as leaked, which is harmless.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    atexit.register(wait_for_gloo)


def wait_for_gloo():
    """Avoid a race in torch, which aborts a script that exits right after a collective.

    A thread of gloo's frees the collective's tensors after the caller has gone on, and needs the
    GIL for that. Asking for the GIL while the interpreter exits aborts the process. A device mesh
    or DDP keeps those threads alive past `destroy_process_group`.
    """
    deadline = time.monotonic() + 5
    while any(map(is_busy_for_gloo, os.listdir("/proc/self/task"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def is_busy_for_gloo(thread):
    """Reading a file releases the GIL, so a thread that waits for the GIL shows as running."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
        return b"(pt_gloo_runloop) R" in stat.read()
    return False
