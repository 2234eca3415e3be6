"""Handles the processes that a finished worker has left running, once the job has succeeded.

A process that holds no GPU keeps running, as under stock torchrun, since it may be uploading the
result. A process that holds a GPU would keep it from the next job, so it gets a limited time.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Callable

from elastic_agent.process import SLOW_DEATH, inspection, keeper
from elastic_agent.process.kept_process import KeptProcess
from elastic_agent.process.threads import in_thread
from rendezvous.util.aio import within
from rendezvous.util.text import abridged, duration

log = logging.getLogger(__name__)

# Many libraries have a process that ends a moment after the worker, which is not worth a log line.
_QUIET_WAIT = 1.0
_POLL_INTERVAL = 0.1


async def settle(process: KeptProcess, rank: int, grace: float) -> bool:
    """Wait for or kill the leftovers that must end. Return whether any others keep running."""

    def gpu_holders() -> list[int]:
        return list(filter(inspection.holds_gpu, process.pids()))

    if await within(min(grace, _QUIET_WAIT), process.gone()):
        return False
    if _exit_ends_all_processes():
        awaited, why = process.pids, "the container or Slurm's step ends with this agent"
    else:
        awaited, why = gpu_holders, "it holds a GPU"
    if names := await _names(awaited):
        message = "rank %d has left %s running, which has %s to end, as %s."
        log.info(message, rank, names, duration(grace), why)
        await within(grace, _until_none(awaited))
    if names := await _names(gpu_holders):
        log.warning(
            "killing %s, which rank %d has left holding a GPU. To allow more than %s for such "
            "work, raise the policy's timeouts.stop_grace.",
            names,
            rank,
            duration(grace),
        )
        for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, SLOW_DEATH)):
            for pid in await in_thread(gpu_holders):
                keeper.send(pid, number, signal.SIGCONT)
            await within(seconds, _until_none(gpu_holders))
    if names := await _names(process.pids):
        log.info("rank %d has left %s running, and this agent does not wait for it.", rank, names)
    return bool(names)


def _exit_ends_all_processes() -> bool:
    """Whether the agent or its shell is the main process of a container or of a Slurm task."""
    mains = {"1", os.environ.get("SLURM_TASK_PID")}
    return bool(mains & {str(os.getpid()), str(os.getppid())})


async def _names(list_pids: Callable[[], list[int]]) -> str:
    names = await in_thread(lambda: inspection.names_of(list_pids()))
    return abridged(names, most=16) if names else ""


async def _until_none(list_pids: Callable[[], list[int]]) -> None:
    while await in_thread(list_pids):
        await asyncio.sleep(_POLL_INTERVAL)
