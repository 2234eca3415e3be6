"""One round's workers, from their start to their `Ending`s."""

import asyncio
import logging
import signal as signals
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from elastic_agent.workers import Ending
from elastic_agent.workers.custody import Custody, Exit, Program
from elastic_agent.workers.entrypoint import Invocation
from elastic_agent.workers.logs import Logs, WorkerLogs
from elastic_agent.workers.threads import in_thread
from rendezvous.aio import within

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a restart waits for a file system or a console that may never answer.
_IO_TIMEOUT = 0.5


@dataclass(frozen=True)
class Plan:
    """All that it takes to start one worker."""

    rank: int
    program: Program  # without its stdout and stderr
    invocation: Invocation
    logs: WorkerLogs


@dataclass(frozen=True)
class _LastWords:
    recorded: str
    stdout: str
    stderr: str


class _Worker:
    def __init__(self, plan: Plan, streams: ExitStack) -> None:
        self.plan = plan
        self.stdout = plan.logs.stdout.open()
        streams.callback(self.stdout.close)
        self.stderr = plan.logs.stderr.open()
        streams.callback(self.stderr.close)
        self.before_stop: _LastWords | None = None

    @property
    def program(self) -> Program:
        fds = {1: self.stdout.inlet, 2: self.stderr.inlet, **self.plan.program.fds}
        return replace(self.plan.program, fds=fds)

    async def recorded(self) -> str:
        return await _briefly(self.plan.logs.error_file.read, "")

    def last_words(self, recorded: str) -> _LastWords:
        return _LastWords(recorded, self.stdout.tail(), self.stderr.tail())

    async def ending(self, ended: Exit) -> Ending:
        if ended.stopped and self.before_stop:
            words = self.before_stop
        else:
            words = replace(self.last_words(""), recorded=await self.recorded())
        return Ending(
            rank=self.plan.rank,
            local_rank=ended.index,
            pid=ended.pid,
            exit_code=ended.exit_code,
            signal=ended.signal,
            stopped=ended.stopped,
            forsaken=ended.forsaken,
            error_file=self.plan.logs.error_file.path,
            recorded=words.recorded,
            stdout=words.stdout,
            stderr=f"cannot run {ended.unrunnable}\n" if ended.unrunnable else words.stderr,
        )


class RunningWorkers:
    """The `Workers` of one round. Stopping them closes `resources`."""

    def __init__(
        self,
        plans: Sequence[Plan],
        resources: ExitStack,
        logs: Logs,
        kill_timeout: float,
        silence_limit: float,
        on_ending: Callable[[Ending], None],
        record_event: Callable[[Ending], None],
    ) -> None:
        with ExitStack() as streams:
            self._workers = [_Worker(plan, streams) for plan in plans]
            self._custody = Custody([worker.program for worker in self._workers], silence_limit)
            self._streams = streams.pop_all()
        for worker in self._workers:
            worker.stdout.close_inlet()
            worker.stderr.close_inlet()
        self.return_values: dict[int, Any] = {}
        self._resources = resources
        self._logs = logs
        self._kill_timeout = kill_timeout
        self._record_event = record_event
        self._endings: list[Ending] = []
        self._reporter = asyncio.create_task(self._report(on_ending))

    async def stop(self, signal: int, grace: float) -> bool:
        try:
            recorded = await asyncio.gather(*(worker.recorded() for worker in self._workers))
            for worker, text in zip(self._workers, recorded, strict=True):
                worker.before_stop = worker.last_words(text)
            gone = await self._custody.stop(signal, grace, self._kill_timeout)
            await self._reporter
        finally:
            self.abandon()
            self._streams.close()
            await _briefly(self._tidy, None)
        await within(_IO_TIMEOUT, self._logs.flushed())
        return gone

    def kill(self) -> None:
        self._custody.kill()

    async def save(self, rank: int, name: str, text: str) -> str | None:
        logs = next(
            (worker.plan.logs for worker in self._workers if worker.plan.rank == rank), None
        )
        return await _briefly(partial(logs.save, name, text), None) if logs else None

    def suspend(self) -> None:
        self._custody.send(signals.SIGSTOP)  # SIGTSTP does nothing to a session without a terminal

    def resume(self) -> None:
        self._custody.send(signals.SIGCONT)

    def abandon(self) -> None:
        """Have everything killed, and do not wait. This needs no event loop."""
        self._custody.abandon()

    async def _report(self, on_ending: Callable[[Ending], None]) -> None:
        async for ended in self._custody.exits():
            worker = self._workers[ended.index]
            ending = await worker.ending(ended)
            if ending.finished:
                self.return_values[ending.rank] = await in_thread(worker.plan.invocation.result)
            self._endings.append(ending)
            on_ending(ending)

    def _tidy(self) -> None:
        with self._resources:
            for ending in self._endings:
                self._record_event(ending)


class FalseStart:
    """Workers that could not be started."""

    def __init__(
        self, endings: Sequence[Ending], resources: ExitStack, on_ending: Callable[[Ending], None]
    ) -> None:
        async def report() -> None:
            for ending in endings:
                on_ending(ending)
            await _briefly(resources.close, None)

        self._reporter = asyncio.create_task(report())

    async def stop(self, signal: int, grace: float) -> bool:
        await self._reporter
        return True

    def kill(self) -> None:
        pass

    async def save(self, rank: int, name: str, text: str) -> str | None:
        return None

    def suspend(self) -> None:
        pass

    def resume(self) -> None:
        pass


async def _briefly(call: Callable[[], T], otherwise: T) -> T:
    """Make a blocking call that must neither hold up a restart nor take the place of its cause."""
    outcome = in_thread(call)
    try:
        return outcome.result() if await within(_IO_TIMEOUT, outcome) else otherwise
    except Exception as error:
        log.warning("a step in stopping the workers failed, and is skipped: %r", error)
        return otherwise
