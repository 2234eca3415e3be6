"""Workers that were started together, from their start to their `WorkerExit`s."""

import asyncio
import logging
import signal as signals
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from elastic_agent.process import SLOW_DEATH
from elastic_agent.process.kept_process import Exit, KeptProcess, Program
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
    """All that it takes to start one worker."""

    rank: int
    local_rank: int
    program: Program  # without its stdout and stderr
    invocation: Invocation
    logs: WorkerLogs
    keeper: socket.socket | None = None  # one from the fork server, for a warm start


@dataclass(frozen=True)
class SharedOptions:
    """What workers that are started together have in common."""

    logs: Logs
    kill_timeout: float
    silence_limit: float
    return_values: dict[int, Any]  # by rank
    on_exit: Callable[[WorkerExit], None]
    record_event: Callable[[WorkerExit], None]


@dataclass(frozen=True)
class _FinalOutput:
    recorded: str
    stdout: str
    stderr: str


class _Worker:
    def __init__(self, plan: Plan, options: SharedOptions) -> None:
        self.plan, self._options = plan, options
        with ExitStack() as streams:
            self._stdout = streams.enter_context(closing(plan.logs.stdout.open()))
            self._stderr = streams.enter_context(closing(plan.logs.stderr.open()))
            fds = {1: self._stdout.inlet, 2: self._stderr.inlet, **plan.program.fds}
            self.process = KeptProcess(
                replace(plan.program, fds=fds), options.silence_limit, plan.keeper
            )
            self._streams = streams.pop_all()
        self._stdout.close_inlet()
        self._stderr.close_inlet()
        self._before_stop: _FinalOutput | None = None
        self.worker_exit: WorkerExit | None = None
        self._reporter = asyncio.create_task(self._report())

    async def recorded(self) -> str:
        return await _call_briefly(self.plan.logs.error_file.read, "")

    def capture_output(self, recorded: str) -> None:
        self._before_stop = self._final_output(recorded)

    def clear_tails(self) -> None:
        self._stdout.clear_tail()
        self._stderr.clear_tail()

    def as_if_ended(self) -> WorkerExit:
        rank, local_rank = self.plan.rank, self.plan.local_rank
        return WorkerExit(rank, local_rank, stdout=self._stdout.tail(), stderr=self._stderr.tail())

    async def wait_for_leftovers(self, seconds: float) -> None:
        if not (self.worker_exit and self.worker_exit.finished):
            return
        if await leftovers.settle(self.process, self.plan.rank, seconds):
            for stream in (self._stdout, self._stderr):
                with warning_on_failure("passing on the output of what is left running"):
                    stream.hand_over()
            await self.process.release()

    async def stop(self, signal: int, grace: float, save_grace: float) -> bool:
        """A script that is saving has `save_grace` in all, if that is more than `grace`."""
        if save_grace <= grace:
            return await self._stop(signal, grace, forever)
        deadline = now() + save_grace
        # Most scripts die of the signal at once, so it is held back too.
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
            "rank %d is slow to die of SIGKILL, as when it frees pinned memory. It has %s in all.",
            self.plan.rank,
            duration(self._options.kill_timeout),
        )

    def close(self) -> None:
        self.process.abandon()
        self._streams.close()

    def _final_output(self, recorded: str) -> _FinalOutput:
        return _FinalOutput(recorded, self._stdout.tail(), self._stderr.tail())

    async def _report(self) -> None:
        worker_exit = await self._worker_exit(await self.process.ended())
        if worker_exit.finished:
            self._options.return_values[worker_exit.rank] = await in_thread(
                self.plan.invocation.result
            )
        self.worker_exit = worker_exit
        self._options.on_exit(worker_exit)

    async def _worker_exit(self, ended: Exit) -> WorkerExit:
        if ended.stopped and self._before_stop:
            output = self._before_stop
        else:
            output = replace(self._final_output(""), recorded=await self.recorded())
        return WorkerExit(
            rank=self.plan.rank,
            local_rank=self.plan.local_rank,
            pid=ended.pid,
            exit_code=ended.exit_code,
            signal=ended.signal,
            stopped=ended.stopped,
            agent_frozen=ended.agent_frozen,
            error_file=self.plan.logs.error_file.path,
            recorded=output.recorded,
            stdout=output.stdout,
            stderr=f"cannot run {ended.unrunnable}\n" if ended.unrunnable else output.stderr,
        )


class WorkerSet:
    """Each worker has a keeper of its own, so that some can be stopped while others live on.

    Stopping the last of them closes `resources`.
    """

    def __init__(self, plans: Sequence[Plan], options: SharedOptions, resources: ExitStack) -> None:
        self._options, self._resources = options, resources
        self._workers: dict[int, _Worker] = {}
        with ExitStack() as unless_all_start:
            for plan in plans:
                self._workers[plan.rank] = worker = _Worker(plan, options)
                unless_all_start.callback(worker.close)
            unless_all_start.pop_all()

    @property
    def ranks(self) -> set[int]:
        """Of the workers that have not been stopped."""
        return set(self._workers)

    async def wait_for_leftovers(self, seconds: float) -> None:
        await asyncio.gather(*(w.wait_for_leftovers(seconds) for w in self._workers.values()))

    async def stop(
        self, signal: int, grace: float, sparing: Collection[int] = (), save_grace: float = 0
    ) -> bool:
        workers = [worker for rank, worker in self._workers.items() if rank not in sparing]
        if self._workers and not workers:
            return True
        try:
            recorded = await asyncio.gather(*(worker.recorded() for worker in workers))
            for worker, text in zip(workers, recorded, strict=True):
                worker.capture_output(text)
            gone = await asyncio.gather(
                *(worker.stop(signal, grace, save_grace) for worker in workers)
            )
        finally:
            for worker in workers:
                worker.close()
                del self._workers[worker.plan.rank]
            await _call_briefly(partial(self._clean_up, workers), None)
        await within(_IO_TIMEOUT, self._options.logs.flushed())
        return all(gone)

    def kill(self) -> None:
        for worker in self._workers.values():
            worker.process.kill()

    def begin_another_round(self) -> None:
        """Forget what survivors have printed, so that it is not taken for a later fault's cause."""
        for worker in self._workers.values():
            worker.clear_tails()

    def as_if_ended(self, rank: int) -> WorkerExit:
        """Return an `WorkerExit` for a worker that still runs, with what it has printed so far."""
        return self._workers[rank].as_if_ended()

    async def save(self, rank: int, name: str, text: str) -> str | None:
        worker = self._workers.get(rank)
        return (
            await _call_briefly(partial(worker.plan.logs.save, name, text), None)
            if worker
            else None
        )

    def suspend(self) -> None:
        self._send(signals.SIGSTOP)  # SIGTSTP does nothing to a session without a terminal.

    def resume(self) -> None:
        self._send(signals.SIGCONT)

    def abandon(self) -> None:
        """Have everything killed, and do not wait. This needs no event loop."""
        for worker in self._workers.values():
            worker.process.abandon()

    def _send(self, number: int) -> None:
        for worker in self._workers.values():
            worker.process.send(number)

    def _clean_up(self, stopped: Sequence[_Worker]) -> None:
        with ExitStack() if self._workers else self._resources:
            for worker in stopped:
                if worker.worker_exit:
                    self._options.record_event(worker.worker_exit)


class FailedStart(WorkerSet):
    """Workers that could not be started."""

    def __init__(
        self,
        exits: Sequence[WorkerExit],
        resources: ExitStack,
        on_exit: Callable[[WorkerExit], None],
    ) -> None:
        async def report() -> None:
            for worker_exit in exits:
                on_exit(worker_exit)
            await _call_briefly(resources.close, None)

        self._workers = {}
        self._reporter = asyncio.create_task(report())

    async def stop(
        self, signal: int, grace: float, sparing: Collection[int] = (), save_grace: float = 0
    ) -> bool:
        await self._reporter
        return True


async def _call_briefly(call: Callable[[], T], otherwise: T) -> T:
    """Make a blocking call, but give up soon, and only warn if it fails.

    It must neither hold up a restart, nor hide the restart's cause behind an error of its own.
    """
    outcome = in_thread(call)
    try:
        return outcome.result() if await within(_IO_TIMEOUT, outcome) else otherwise
    except Exception as error:
        log.warning("a step in stopping the workers failed, and is skipped: %r", error)
        return otherwise
