"""Supervises workers that were started together, and reports how each one ends."""

import asyncio
import logging
import math
import signal as signals
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from elastic_agent.process import SLOW_DEATH
from elastic_agent.process.kept_process import KeptProcess, Program
from elastic_agent.process.threads import in_thread
from elastic_agent.workers import WorkerExit, leftovers
from elastic_agent.workers.entrypoint import Invocation
from elastic_agent.workers.logs import Logs, WorkerLogs
from elastic_agent.workers.own_saves import AFTER_SIGNAL, BEFORE_SIGNAL, Pauses, SaveWatch
from rendezvous.util.aio import forever, now, within
from rendezvous.util.optional import warning_on_failure
from rendezvous.util.text import duration

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a restart waits for a file system or a console that may never answer.
_IO_TIMEOUT = 0.5


@dataclass(frozen=True)
class Plan:
    """Everything needed to start one worker."""

    rank: int
    local_rank: int
    program: Program  # without its stdout and stderr
    invocation: Invocation
    logs: WorkerLogs
    keeper: socket.socket | None = None  # a channel to a forked keeper, for a warm start


@dataclass(frozen=True)
class SharedOptions:
    logs: Logs
    kill_timeout: float
    silence_limit: float
    return_values: dict[int, Any]  # by rank
    on_exit: Callable[[WorkerExit], None]
    record_event: Callable[[WorkerExit], None]


class Worker:
    def __init__(self, plan: Plan, options: SharedOptions) -> None:
        self.plan, self._options = plan, options
        with ExitStack() as streams:
            self._stdout = streams.enter_context(closing(plan.logs.open_stdout()))
            self._stderr = streams.enter_context(closing(plan.logs.open_stderr()))
            fds = {1: self._stdout.inlet, 2: self._stderr.inlet, **plan.program.fds}
            self.process = KeptProcess(
                replace(plan.program, fds=fds), options.silence_limit, plan.keeper
            )
            self._streams = streams.pop_all()
        self._stdout.close_inlet()
        self._stderr.close_inlet()
        self._before_stop: WorkerExit | None = None
        self.exit: WorkerExit | None = None
        self._reporter = asyncio.create_task(self._report())

    async def read_error_file(self) -> str:
        return await _call_briefly(self.plan.logs.error_file.read, "")

    async def save(self, name: str, text: str) -> str | None:
        return await _call_briefly(partial(self.plan.logs.save, name, text), None)

    def capture_output(self, recorded: str) -> None:
        """Keep the output from before the stop signal, so that the reaction to it is not blamed."""
        self._before_stop = replace(self.as_if_ended(), recorded=recorded)

    def clear_tails(self) -> None:
        """Forget a survivor's output, so that it is not taken for the cause of a later fault."""
        self._stdout.clear_tail()
        self._stderr.clear_tail()

    def as_if_ended(self) -> WorkerExit:
        """Return a `WorkerExit` with only the ranks and the output so far."""
        rank, local_rank = self.plan.rank, self.plan.local_rank
        return WorkerExit(rank, local_rank, stdout=self._stdout.tail(), stderr=self._stderr.tail())

    def last_output(self) -> tuple[str, str]:
        """Return the ends of stdout and stderr, however old. This works after `close` too."""
        return self._stdout.tail(math.inf), self._stderr.tail(math.inf)

    async def wait_for_leftovers(self, seconds: float) -> None:
        if not (self.exit and self.exit.finished):
            return
        if await leftovers.settle(self.process, self.plan.rank, seconds):
            for stream in (self._stdout, self._stderr):
                with warning_on_failure("passing on the output of what is left running"):
                    stream.hand_over()
            await self.process.release()

    async def stop(self, signal: int, grace: float, save_grace: float) -> bool:
        """A script that is saving gets `save_grace` in all, if that is more than `grace`."""
        if save_grace <= grace:
            return await self._stop(signal, grace, forever)
        deadline = now() + save_grace
        # Most scripts die of the signal at once, so the signal too waits for the save.
        await self.process.wait_for(self._until_saved(BEFORE_SIGNAL, 0), save_grace - grace)
        until_saved = partial(self._until_saved, AFTER_SIGNAL, grace)
        return await self._stop(signal, max(grace, deadline - now()), until_saved)

    async def _until_saved(self, pauses: Pauses, at_least: float) -> None:
        message = "rank %d is writing a file. The restart waits for it, up to timeouts.stop_grace."
        on_delay = partial(log.info, message, self.plan.rank)
        await SaveWatch(self.process.pids, pauses).until_idle(at_least, on_delay)

    async def _stop(self, signal: int, grace: float, until: Callable[[], Awaitable[None]]) -> bool:
        warning = asyncio.create_task(self._warn_of_slow_death())
        try:
            gone = await self.process.stop(signal, grace, self._options.kill_timeout, until)
        finally:
            warning.cancel()
        await self._reporter
        return gone

    async def _warn_of_slow_death(self) -> None:
        await self.process.killed()
        await asyncio.sleep(SLOW_DEATH)
        log.warning(
            "rank %d is slow to exit after SIGKILL, perhaps because it is freeing pinned memory. "
            "Waiting up to %s in total.",
            self.plan.rank,
            duration(self._options.kill_timeout),
        )

    def close(self) -> None:
        self.process.abandon()
        self._streams.close()

    async def _report(self) -> None:
        ended = await self.process.ended()
        if ended.stopped and self._before_stop:
            output = self._before_stop
        else:
            output = replace(self.as_if_ended(), recorded=await self.read_error_file())
        worker_exit = replace(
            output,
            pid=ended.pid,
            exit_code=ended.exit_code,
            signal=ended.signal,
            stopped=ended.stopped,
            agent_frozen=ended.agent_frozen,
            error_file=self.plan.logs.error_file.path,
            stderr=f"cannot run {ended.unrunnable}\n" if ended.unrunnable else output.stderr,
        )
        if worker_exit.finished:
            self._options.return_values[self.plan.rank] = await in_thread(
                self.plan.invocation.result
            )
        self.exit = worker_exit
        self._options.on_exit(worker_exit)


class WorkerSet:
    """Each worker has its own keeper process, so that some can be stopped while others live on.

    Stopping the last worker, or an empty set, closes `resources`.
    """

    def __init__(self, plans: Sequence[Plan], options: SharedOptions, resources: ExitStack) -> None:
        self._options, self._resources = options, resources
        self.workers: dict[int, Worker] = {}  # by rank, until they are stopped
        with ExitStack() as unless_all_start:
            for plan in plans:
                self.workers[plan.rank] = worker = Worker(plan, options)
                unless_all_start.callback(worker.close)
            unless_all_start.pop_all()

    async def wait_for_leftovers(self, seconds: float) -> None:
        await asyncio.gather(*(w.wait_for_leftovers(seconds) for w in self.workers.values()))

    async def stop(
        self, signal: int, grace: float, sparing: Collection[int] = (), save_grace: float = 0
    ) -> bool:
        workers = [worker for rank, worker in self.workers.items() if rank not in sparing]
        if self.workers and not workers:
            return True
        try:
            recorded = await asyncio.gather(*(worker.read_error_file() for worker in workers))
            for worker, text in zip(workers, recorded, strict=True):
                worker.capture_output(text)
            gone = await asyncio.gather(
                *(worker.stop(signal, grace, save_grace) for worker in workers)
            )
        finally:
            for worker in workers:
                worker.close()
                del self.workers[worker.plan.rank]
            await _call_briefly(partial(self._clean_up, workers), None)
        await within(_IO_TIMEOUT, self._options.logs.flushed())
        return all(gone)

    def kill(self) -> None:
        for worker in self.workers.values():
            worker.process.kill()

    def suspend(self) -> None:
        for worker in self.workers.values():
            worker.process.send(signals.SIGSTOP)  # SIGTSTP does nothing without a terminal.

    def resume(self) -> None:
        for worker in self.workers.values():
            worker.process.send(signals.SIGCONT)

    def abandon(self) -> None:
        """Kill every worker without waiting. This needs no event loop."""
        for worker in self.workers.values():
            worker.process.abandon()

    def _clean_up(self, stopped: Sequence[Worker]) -> None:
        with ExitStack() if self.workers else self._resources:
            for worker in stopped:
                if worker.exit:
                    self._options.record_event(worker.exit)


async def _call_briefly(call: Callable[[], T], otherwise: T) -> T:
    """Make a blocking call, but return `otherwise` if it stalls or fails.

    The call must neither delay a restart, nor hide the restart's cause behind its own error.
    """
    outcome = in_thread(call)
    try:
        return outcome.result() if await within(_IO_TIMEOUT, outcome) else otherwise
    except Exception as error:
        log.warning("a step in stopping the workers failed, and is skipped: %r", error)
        return otherwise
