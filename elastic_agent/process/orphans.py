"""Kills and reaps processes that have lost their parent.

When a keeper is killed, the kernel kills its worker's process group. A descendant that had left the
group is then below no process of ours, and can be found only by the inherited `MARKER` variable.
"""

import asyncio
import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psutil

from elastic_agent.process.threads import in_thread

MARKER = "TORCHRUN_RESILIENT_KEEPER"


async def sweep(mark: str, groups: Collection[int]) -> None:
    """Kill every process whose `MARKER` is `mark`. Return when those and `groups` are gone."""
    seen: set[psutil.Process] = set()
    pause = 0.01
    # Poll, because these processes are not our children.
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
            # A process in one of `groups` is waited for but not killed, because the group's number
            # may have been reused by a process that is not ours.
            if process not in seen and os.getpgid(pid) not in groups:
                continue
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                alive = True
            elif process.ppid() == os.getpid():  # as PID 1, we have inherited it
                os.waitpid(pid, os.WNOHANG)
    return alive


@contextmanager
def reaping_as_init() -> Iterator[None]:
    """As PID 1 of a container, reap its orphans, such as those that `kubectl exec` leaves.

    This may reap a keeper before `subprocess` does, which is harmless: we never read that status.
    """
    if os.getpid() != 1 or threading.current_thread() is not threading.main_thread():
        yield
        return

    def reap() -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, reap)
    try:
        reap()
        yield
    finally:
        loop.remove_signal_handler(signal.SIGCHLD)
