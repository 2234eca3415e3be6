"""Finds the PCI addresses of this job's GPUs, by which the kernel log names them.

Only CUDA knows which GPUs CUDA_VISIBLE_DEVICES, a container or MIG leave visible. A child runs this
file to ask CUDA, so that a broken driver cannot hang the agent. No CUDA context is created.
"""

import ctypes
import subprocess
import sys

_WAIT = 60.0


def visible_gpu_addresses() -> list[str]:
    """Return addresses such as "0000:3B:00.0", or none if CUDA cannot say. This call blocks."""
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_WAIT, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.split()


def _print_addresses() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, address = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for number in range(count.value):
        failed = cuda.cuDeviceGet(ctypes.byref(device), number)
        if failed or cuda.cuDeviceGetPCIBusId(address, len(address), device):
            sys.exit(1)
        print(address.value.decode())


if __name__ == "__main__":
    _print_addresses()
