"""Cleaning up after a keeper that was killed.

The kernel has then killed the workers' process groups. What had left those groups is no longer
below any process of ours, and is known only by a variable that it inherited.
"""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress

import psutil

from elastic_agent.workers.threads import in_thread

MARKER = "TORCHRUN_RESILIENT_KEEPER"


async def sweep(mark: str, groups: Collection[int]) -> None:
    """Kill every process that bears `mark`, and return when they and `groups` are gone."""
    seen: set[psutil.Process] = set()
    pause = 0.01
    # These are not our children, so nothing tells us of their end.
    while await in_thread(lambda: _kill(mark, groups, seen)):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 1)


def _kill(mark: str, groups: Collection[int], seen: set[psutil.Process]) -> bool:
    """Make one pass, and return whether it found anything alive.

    `seen` remembers the processes, because one that is exiting no longer shows its variables.
    """
    alive = False
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            with suppress(psutil.Error):
                if process.environ().get(MARKER) == mark:
                    seen.add(process)
                    process.kill()
            # A group's number may have passed to a stranger, so it is no ground for a signal.
            if process not in seen and os.getpgid(pid) not in groups:
                continue
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                alive = True
            elif process.ppid() == os.getpid():  # as PID 1, we have inherited it
                os.waitpid(pid, os.WNOHANG)
    return alive
