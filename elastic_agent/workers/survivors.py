"""Keeps recoverable workers alive from one round to the next.

A worker that has unwound (left its recoverable function) is parked until the next round. A worker
that does not unwind in time is restarted. `runtime.recovery.link` is the worker's end.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

from elastic_agent.boot._resilient_probe import RECOVERY_VARIABLE, SNAPSHOT_SERVER_VARIABLE
from elastic_agent.process.channel import Channel
from elastic_agent.workers import Assignment, FailedCollective, UncaughtError, WorkerExit, Workers
from elastic_agent.workers.launcher import ProcessLauncher
from elastic_agent.workers.local_server import LocalServer
from elastic_agent.workers.snapshot_server import SnapshotServerProcess
from elastic_agent.workers.worker_set import Worker, WorkerSet
from rendezvous.records.base import FrozenModel
from rendezvous.util.aio import Condition, within
from rendezvous.util.text import duration, printable

log = logging.getLogger(__name__)

ANSWER_WAIT = 2.0  # for a worker's listener thread to acknowledge an abort
UNWIND_WAIT = 10.0  # for the worker's main thread to leave the recoverable function

Word = Literal["error", "aborting", "parked", "located"]


class _Message(FrozenModel):
    say: Word
    text: str = ""


class _Link:
    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self._channel = pid, channel
        self.said: set[Word] = set()  # in this round
        self.is_open = True

    def order(self, order: str, **details: object) -> None:
        if self.is_open:
            self._channel.send({"order": order, **details})


class Survivors:
    """Implements both `Launcher` and the `Workers` of the current round."""

    def __init__(
        self,
        launcher: ProcessLauncher,
        snapshot_server: SnapshotServerProcess,
        is_own_error: Callable[[str], bool],
    ) -> None:
        """`is_own_error` says whether a traceback is the worker's fault, and not a peer's."""
        self._launcher, self._snapshot_server = launcher, snapshot_server
        self._is_own_error = is_own_error
        self._server = LocalServer(self._serve)
        self._worker_sets: list[WorkerSet] = []
        self._links: dict[int, _Link] = {}  # by rank
        self._survivors: set[int] = set()  # the ranks that `stop_parked` has last spared
        self._assignment: Assignment | None = None
        self._on_exit: Callable[[WorkerExit], None] | None = None
        self._changed = Condition()
        self._stopping = asyncio.Lock()
        # The last round that this agent has started, and its workers by rank, even once stopped.
        self.latest_round = 0
        self.latest_workers: Mapping[int, Worker] = {}

    @property
    def reached(self) -> int:
        return self._snapshot_server.reached

    @property
    def keepers(self) -> Mapping[int, int]:
        running = {rank: w.process for rank, w in self._workers.items() if not w.exit}
        return {rank: process.keeper for rank, process in running.items() if process.keeper}

    async def start(self, assignment: Assignment, on_exit: Callable[[WorkerExit], None]) -> Workers:
        self._server.open()
        survivors = self._survivors
        snapshot_server = self._snapshot_server.begin_round(assignment)
        env = {
            **assignment.env,
            RECOVERY_VARIABLE: self._server.variable,
            SNAPSHOT_SERVER_VARIABLE: snapshot_server,
        }
        worker_set = await self._launcher.start(replace(assignment, env=env), self._end, survivors)
        for survivor in self._workers.values():
            survivor.clear_tails()
        self._worker_sets.append(worker_set)
        self._assignment, self._on_exit = assignment, on_exit
        self.latest_round, self.latest_workers = assignment.restarts + 1, self._workers
        for rank in survivors:
            if link := self._links.get(rank):
                link.said.clear()
                env = self._launcher.variables(assignment, rank)
                link.order("enter", env=env, snapshot_server=snapshot_server)
            else:  # The worker has died since it was spared.
                killed = WorkerExit(rank, 0, signal=signal.SIGKILL)
                asyncio.get_running_loop().call_soon(on_exit, killed)
        return self

    async def stop_parked(self, unless_in: Assignment | None = None) -> bool:
        if unless_in and self._assignment and unless_in.seat == self._assignment.seat:
            is_edited = unless_in.code_version != self._assignment.code_version
            may_survive = not (is_edited or unless_in.why_cold)
            self._survivors = self._parked() - {unless_in.at_fault} if may_survive else set()
            return await self._stop(signal.SIGKILL, 0, self._survivors)
        self._survivors = set()
        return await self._stop(signal.SIGTERM, 1, set())

    async def park(self, seconds: float) -> None:
        timeout = min(UNWIND_WAIT, seconds)
        await asyncio.gather(*(self._park(r, link, timeout) for r, link in self._links.items()))

    async def wait_for_leftovers(self, seconds: float) -> None:
        await asyncio.gather(*(each.wait_for_leftovers(seconds) for each in self._worker_sets))

    async def stop(self, signal: int, grace: float, save_grace: float = 0) -> bool:
        self._snapshot_server.end_round()
        try:
            return await self._stop(signal, grace, self._parked(), save_grace)
        finally:
            self._on_exit = None

    def error_output(self, rank: int) -> str:
        worker = self._workers.get(rank)
        return worker.as_if_ended().stderr if worker else ""

    def give_up(self, rank: int, why: FailedCollective | UncaughtError) -> None:
        if self._on_exit and (worker := self._workers.get(rank)):
            if isinstance(why, UncaughtError):
                self._on_exit(replace(worker.as_if_ended(), exit_code=1, lingered=why.waited))
            else:
                self._on_exit(replace(worker.as_if_ended(), collective=why))

    def kill(self) -> None:
        self._snapshot_server.end_round()
        for worker_set in self._worker_sets:
            worker_set.kill()

    async def save(self, rank: int, name: str, text: str) -> str | None:
        worker = self._workers.get(rank)
        return await worker.save(name, text) if worker else None

    def suspend(self) -> None:
        for worker_set in self._worker_sets:
            worker_set.suspend()

    def resume(self) -> None:
        for worker_set in self._worker_sets:
            worker_set.resume()

    @property
    def _workers(self) -> dict[int, Worker]:
        return {rank: w for each in self._worker_sets for rank, w in each.workers.items()}

    def _parked(self) -> set[int]:
        return {rank for rank, link in self._links.items() if "parked" in link.said}

    async def _stop(
        self, number: int, grace: float, sparing: set[int], save_grace: float = 0
    ) -> bool:
        async with self._stopping:
            stops = (each.stop(number, grace, sparing, save_grace) for each in self._worker_sets)
            gone = await asyncio.gather(*stops)
            self._worker_sets = [each for each in self._worker_sets if each.workers]
        return all(gone)

    def _end(self, worker_exit: WorkerExit) -> None:
        self._links.pop(worker_exit.rank, None)
        if self._on_exit:
            self._snapshot_server.after_last_save(worker_exit, self._on_exit)

    async def _park(self, rank: int, link: _Link, timeout: float) -> None:
        async def says(word: Word, seconds: float) -> bool:
            await within(
                seconds, self._changed.until(lambda: word in link.said or not link.is_open)
            )
            return word in link.said

        link.order("abort")
        if not await says("aborting", ANSWER_WAIT):
            return
        if await says("parked", timeout) or not link.is_open:
            return
        log.warning(
            "rank %d has not left its recoverable function within %s, so it gets a new process.",
            rank,
            duration(timeout),
        )
        self._links.pop(rank, None)
        link.order("locate")
        await says("located", ANSWER_WAIT)

    async def _serve(self, rank: int, pid: int, channel: Channel) -> None:
        if self._assignment is None:
            return
        self._links[rank] = link = _Link(pid, channel)
        given = [name for name in os.environ if "NCCL" in name]  # set by the user, not torchrun
        link.order("welcome", given=given)
        try:
            while line := await channel.readline():
                self._update(rank, link, _Message.model_validate_json(line))
        finally:
            link.is_open = False
            if self._links.get(rank) is link:
                del self._links[rank]
            self._changed.notify()

    def _update(self, rank: int, link: _Link, message: _Message) -> None:
        link.said.add(message.say)
        if message.say == "located":
            log.warning("rank %d was stuck at %s.", rank, printable(message.text))
        elif message.say == "error" and self._is_own_error(message.text):
            link.order("raise")
        elif message.say == "error" and self._on_exit:
            # The worker is still alive. Report it as a victim, so that the round ends even if no
            # other worker reports the cause.
            self._on_exit(WorkerExit(rank, 0, link.pid, recorded=message.text))
        self._changed.notify()
