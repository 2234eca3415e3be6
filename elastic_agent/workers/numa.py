"""Implements `--numa-binding`. This overrides torch's private `SubprocessHandler._popen`."""

import os
import re
from collections.abc import Sequence
from typing import Any

from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from elastic_agent.runtime.snapshots.numa import parse_cpu_list

_ONLY_CPUS = re.compile(r"numactl --physcpubind=([0-9,-]+)")
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class _DryRun(SubprocessHandler):
    """Records how torch would start a process, which is the only way to learn its binding."""

    def _popen(self, args: tuple[str, ...], env: dict[str, str]) -> Any:
        self.argv = list(args)
        self.cpus = os.sched_getaffinity(0)


def bind(spec: WorkerSpec, argv: Sequence[str], local_rank: int) -> tuple[list[str], set[int]]:
    """Return the command to run, and the CPUs to start it on if it is bound. This blocks.

    torch binds a worker through the affinity of the thread that starts it, or by wrapping it in
    `numactl`. A `numactl` that only sets the affinity is dropped, so that warm start still works.
    """
    options = getattr(spec, "numa_options", None)
    if options is None:
        return list(argv), set()
    run = _DryRun(argv[0], tuple(argv[1:]), {}, None, None, local_rank, options)
    if run.argv[2:] == list(argv) and (only := _ONLY_CPUS.fullmatch(" ".join(run.argv[:2]))):
        return list(argv), set(parse_cpu_list(only[1]))
    return run.argv, run.cpus


def why_not_after_a_fork(spec: WorkerSpec) -> str | None:
    """Return why a forked worker cannot be bound, or None if it can.

    OpenMP reads the CPU affinity when torch is imported, and the fork server is not bound.
    """
    if getattr(spec, "numa_options", None) is None:
        return None
    if "OMP_NUM_THREADS" not in os.environ:
        return "torch would count the CPUs before NUMA binding. Set OMP_NUM_THREADS"
    name = next((name for name in _PINNING if name in os.environ), None)
    return name and f"{name} would place threads before NUMA binding"
