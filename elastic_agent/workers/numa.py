"""`--numa-binding`. This uses torch's private `SubprocessHandler._popen`."""

import os
from collections.abc import Sequence
from typing import Any

from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler


class _DryRun(SubprocessHandler):
    """Notes how torch would start a process, which is the only way to learn its binding."""

    def _popen(self, args: tuple[str, ...], env: dict[str, str]) -> Any:
        self.argv = list(args)
        self.cpus = os.sched_getaffinity(0)


def bind(spec: WorkerSpec, argv: Sequence[str], local_rank: int) -> tuple[list[str], set[int]]:
    """The command to run, and the CPUs to start it on if it is bound. This blocks.

    Both are returned because torch may bind by wrapping the command, or through the affinity of
    the thread that starts it.
    """
    options = getattr(spec, "numa_options", None)
    if options is None:
        return list(argv), set()
    run = _DryRun(argv[0], tuple(argv[1:]), {}, None, None, local_rank, options)
    return run.argv, run.cpus
