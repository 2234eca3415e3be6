"""Places a rank's buffers on the NUMA node of its GPU or its worker.

Linux allocates a page on the node of the CPU that asks for it. So the snapshot server's thread
moves to that node's CPUs first. `mbind` would need a capability that containers lack.
"""

import contextlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path


def nearest_cpus(pci_address: str | None, sys: Path = Path("/sys")) -> list[int]:
    """Return the CPUs of the GPU's NUMA node, or else of the nodes that this thread may run on."""
    if pci_address:
        with contextlib.suppress(OSError):
            return _cpus_in(sys / "bus/pci/devices" / pci_address / "local_cpulist")
    nodes = map(_cpus_in, sorted(sys.glob("devices/system/node/node*/cpulist")))
    allowed = os.sched_getaffinity(0)
    return [cpu for cpus in nodes if not allowed.isdisjoint(cpus) for cpu in cpus]


def move_thread_to(cpus: Collection[int]) -> None:
    """Restrict the calling thread to those of `cpus` that it may use, if there are any."""
    if usable := os.sched_getaffinity(0).intersection(cpus):
        os.sched_setaffinity(0, usable)


def move_thread_to_gpu(pci_addresses: Sequence[str], gpu: int) -> None:
    """Move the calling thread to the GPU's NUMA node, if there is such a GPU."""
    if gpu < len(pci_addresses):
        move_thread_to(nearest_cpus(pci_addresses[gpu].lower()))


def has_several_nodes() -> bool:
    return len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) > 1


def parse_cpu_list(text: str) -> list[int]:
    """Expand a list such as `0-3,8`."""
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span.strip()]
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


def _cpus_in(file: Path) -> list[int]:
    return parse_cpu_list(file.read_text())
