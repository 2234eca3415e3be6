"""Which of the node's GPUs are this job's, by the PCI addresses that the kernel log names them by.

Only CUDA knows what CUDA_VISIBLE_DEVICES, a container or MIG leaves to a process. It is asked in a
child, which runs this file, so that a broken driver cannot hang the agent. No context is made.
"""

import ctypes
import subprocess
import sys

_WAIT = 60.0


def visible_gpu_addresses() -> list[str]:
    """Such as "0000:3B:00.0". The list is empty if CUDA cannot say. This blocks."""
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
        if cuda.cuDeviceGet(ctypes.byref(device), number):
            sys.exit(1)
        if cuda.cuDeviceGetPCIBusId(address, len(address), device):
            sys.exit(1)
        print(address.value.decode())


if __name__ == "__main__":
    _print_addresses()
