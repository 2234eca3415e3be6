"""What the processes below a keeper are doing, read from /proc. Every function here blocks."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

import psutil

# The devices that CUDA, ROCm, Intel's GPUs, other accelerators and WSL keep open while in use.
GPU_DEVICE = re.compile(r"/dev/(nvidia([0-9]+|-uvm)|kfd|dri/renderD[0-9]+|accel/accel[0-9]+|dxg)")


def pids_below(parent: int) -> list[int]:
    """List all descendants. A restart waits for this, so scan all of /proc only as a fallback."""
    if not os.path.exists("/proc/thread-self/children"):
        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(parent).children(recursive=True)]
        return []
    found = [parent]
    for pid in found:
        for thread in listing(f"/proc/{pid}/task"):
            found.extend(map(int, read_or_empty(f"{thread}/children").split()))
    return found[1:]


def open_files(pid: int) -> dict[str, str]:
    """Map the link of each descriptor, such as /proc/7/fd/3, to the path that it has open."""
    paths = {}
    for link in listing(f"/proc/{pid}/fd"):
        with suppress(OSError):
            paths[link] = os.readlink(link)
    return paths


def is_open_for_writing(link: str) -> bool:
    flags = re.search(rb"flags:\s*([0-7]+)", read_or_empty(link.replace("/fd/", "/fdinfo/")))
    return bool(flags and int(flags[1], 8) & os.O_ACCMODE != os.O_RDONLY)


def bytes_written(pid: int) -> int:
    """Count the bytes written to storage, not pipes or sockets. 0 if the kernel does not count."""
    count = re.search(rb"(?m)^write_bytes: ([0-9]+)", read_or_empty(f"/proc/{pid}/io"))
    return int(count[1]) if count else 0


def waits_for_disk(pid: int) -> bool:
    stats = (read_or_empty(f"{thread}/stat") for thread in listing(f"/proc/{pid}/task"))
    return any(stat.rpartition(b") ")[2].startswith(b"D") for stat in stats)


def holds_gpu(pid: int) -> bool:
    return any(map(GPU_DEVICE.fullmatch, open_files(pid).values()))


def names_of(pids: Iterable[int]) -> list[str]:
    """Name each process by its program and script only, as other arguments may hold secrets."""
    names = []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            scripts = (word for word in process.cmdline()[1:] if word.endswith((".py", ".sh")))
            words = [process.name(), os.path.basename(next(scripts, ""))]
            names.append(f"{' '.join(filter(None, dict.fromkeys(words)))} (pid {pid})")
    return names


def listing(folder: str) -> list[str]:
    with suppress(OSError):
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    return []


def read_or_empty(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""
