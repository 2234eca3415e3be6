"""Tells whether one of the job's NVIDIA GPUs does real work."""

import ctypes
from collections.abc import Collection
from contextlib import suppress
from functools import cache

from elastic_agent.monitor.meters.nvml import LIBRARY, NvmlBinding, Unhealthy


def is_gpu_working(pids: Collection[int], nvml: NvmlBinding | None = None) -> bool:
    """`pids` are the job's processes that have a GPU open. This blocks.

    If the driver lists none of them, as in a container, every GPU that we may reach counts.
    """
    if not pids or (nvml := nvml or _load()) is None:
        return False
    # The session ends each time, because a GPU cannot be reset while a process has it open.
    with suppress(Unhealthy), nvml.session():
        reachable = nvml.reachable_gpus()
        ours = [gpu for gpu in reachable if _is_used_by(nvml, gpu, pids)]
        return any(_is_working(nvml, gpu) for gpu in ours or reachable)
    return False


def _is_used_by(nvml: NvmlBinding, gpu: ctypes.c_void_p, pids: Collection[int]) -> bool:
    with suppress(Unhealthy):
        return not nvml.pids_on(gpu).isdisjoint(pids)
    return False


def _is_working(nvml: NvmlBinding, gpu: ctypes.c_void_p) -> bool:
    """A kernel that spins in a hung collective shows 100% and 0%. A display can show 0% and 1%."""
    with suppress(Unhealthy):
        kernels, memory = nvml.utilization(gpu)
        return kernels > 0 and memory > 0
    return False


@cache
def _load() -> NvmlBinding | None:
    with suppress(OSError):
        return NvmlBinding(ctypes.CDLL(LIBRARY))
    return None
