"""The agent's end of the probes in its workers (`boot/_resilient_probe`)."""

import asyncio
import contextlib
import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import psutil
from pydantic import Field, ValidationError

from elastic_agent.boot._resilient_probe import EXITING, STACK_SIGNAL, VARIABLE
from elastic_agent.monitor.meters import LocalMeter
from elastic_agent.monitor.readings import Failure, Reading, Transport, Uncaught
from elastic_agent.process.channel import Channel
from elastic_agent.runtime.local_channel import LONGEST_LINE
from elastic_agent.workers.local_server import LocalServer
from elastic_agent.workers.warm.recipe import Recipe
from rendezvous.records.base import Count, FrozenModel
from rendezvous.records.faults import State
from rendezvous.util.aio import Condition, within

log = logging.getLogger(__name__)

# A probe that takes longer than this to answer is silent: its process is stopped or holds the GIL.
ANSWER_WAIT = 0.5
DUMP_WAIT = 0.2
IMPORTS_WAIT = 10.0

_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
# In faulthandler's dump, a thread in `torch.save` that waits for the GPU. It keeps the GIL.
_WAITS_FOR_THE_GPU = re.compile(r'/torch/storage\.py", line \d+ in cpu\n')


class _Answer(FrozenModel):
    beats: int
    transfer_beats: int = 0  # progress for hang detection, but not training
    modules: int = 0
    importing: bool = False
    waiting: bool = False
    pending: Literal["device", "host"] | None = None  # where a collective is under way
    blind: str | None = None  # the error that keeps the probe from reading the collectives
    counts: dict[str, int] | None = None
    statuses: tuple[tuple[int, int], ...] = ()
    timeout: float | None = None
    failure: Failure | None = None
    reports_failures: bool = False
    has_watchdog: bool = True
    trainer: tuple[Count, bool] | None = None
    uncaught: str = ""
    is_os_error: bool = False
    transport: Transport | None = None  # only in the first answer after it is known
    may_be_last: bool = False  # a long wait in a collective may soon time out and abort
    is_state_closed: bool = False
    # The fields up to `waits_on_gpu` are sent only for `locate`, `inspect` and `may_be_last`.
    entered: dict[str, int] | None = None
    unfinished: dict[str, int] | None = None
    sizes: dict[str, Annotated[int, Field(ge=1)]] | None = None
    may_be_queued: bool = False  # the unfinished collectives may wait behind a send or a receive
    device_stuck: bool = False
    waits_on_gpu: bool = False
    frames: tuple[str, ...] = ()  # only for `locate`: the main thread's, as module:function:line
    stack: str = ""  # only for `inspect`, or with `may_be_last`
    # The next two are sent only for `imports`.
    imports: Recipe | None = None
    imports_error: str | None = None

    @property
    def counts_on_device(self) -> dict[str, int]:
        """Collectives entered, by group: the GPU's count if it is known, or else the script's."""
        return (self.counts or {}) | (self.entered or {})

    @property
    def shows_training(self) -> bool:
        """Whether the worker has trained. `statuses` outlives a destroyed process group."""
        enqueued = (number > 0 for number, _ in self.statuses)
        return bool(self.beats) or any((self.counts or {}).values()) or any(enqueued)


class _Probe:
    """The probe in one Python process. A wrapper script may start several for one rank."""

    def __init__(self, rank: int, pid: int, channel: Channel) -> None:
        self.rank, self.pid, self._channel = rank, pid, channel
        self.process: psutil.Process | None = None
        # The process may be gone, with its last line unread.
        with contextlib.suppress(psutil.Error):
            self.process = psutil.Process(pid)
        self.answer = _Answer(beats=0)
        self.before_timeout: _Answer | None = None  # the last answer, if it `may_be_last`
        self.with_stack: _Answer | None = None  # the answer to the latest `inspect`
        self.owes_answer = False
        self.has_joined = False  # the worker has used torch.distributed or called heartbeat()
        self.dump = ""
        self.imports: Recipe | None = None
        self.transport: Transport | None = None
        self.uncaught: Uncaught | None = None
        self.has_trained = self.was_blind = False
        self.was_computing = False  # the main thread was running just before the last question
        self.is_exiting = False
        self.is_open = True

    def ask(self, question: bytes) -> None:
        if self.is_open and (not self.owes_answer or question not in (b"?", b"w")):
            self.owes_answer = True
            self._channel.write(question)

    def update(self, line: bytes) -> None:
        is_last = line.startswith(EXITING)
        self.is_exiting |= is_last
        try:
            answer = _Answer.model_validate_json(line.removeprefix(EXITING))
        except ValidationError as error:
            problem = error.errors()[0]
            if not problem["loc"]:  # A line that is not JSON is part of faulthandler's dump.
                self.dump = (self.dump + line.decode(errors="replace"))[:LONGEST_LINE]
                return
            answer = _Answer(beats=0, blind=f"{problem['loc'][0]}: {problem['msg']}")
        self.transport = answer.transport or self.transport
        if answer.uncaught:
            self.uncaught = Uncaught(answer.uncaught, answer.is_os_error)
        self.has_trained |= answer.shows_training
        self.was_blind |= answer.blind is not None
        if is_last:
            return
        self.answer, self.owes_answer = answer, False
        if answer.stack:
            self.with_stack = answer
        if not answer.failure:
            self.before_timeout = answer if answer.may_be_last and answer.entered else None
        self.imports = answer.imports or self.imports
        self.has_joined |= bool(answer.counts or answer.waiting or answer.beats)
        if answer.imports_error:
            log.warning(
                "no warm start: a worker cannot list its imports (%s).", answer.imports_error
            )

    def reading(self, answer: _Answer | None = None, *, silent: bool = False) -> Reading:
        answer = answer or self.answer
        counts = answer.counts or {}
        return Reading(
            rank=self.rank,
            progress=(
                self.pid,
                self.is_exiting,
                self.is_open,
                answer.modules,
                answer.beats,
                answer.transfer_beats,
                *counts.values(),
                *answer.statuses,
            ),
            has_joined=self.has_joined,
            counts=answer.counts_on_device,
            ended=sum(max(0, completed) for _, completed in answer.statuses),
            beats=answer.beats,
            is_starting=self.is_open and self._is_starting(),
            is_held_up=not self.owes_answer and self._is_held_up(),
            lingers=bool(self.uncaught) and self.is_open and not self.is_exiting,
            state=self._state(answer, silent),
            timeout=answer.timeout,
            failure=answer.failure if self.is_open else None,
            may_hide_failure=self.is_open and self.owes_answer and answer.reports_failures,
            has_watchdog=answer.has_watchdog,
            device_stuck=answer.device_stuck,
            trainer=answer.trainer if self.is_open else None,
            blind=answer.blind if self.is_open else None,
            stack=self.dump.strip() if silent else answer.stack if self.is_open else "",
            pid=self.pid,
            is_state_closed=answer.is_state_closed,
            is_computing=self.was_computing,
        )

    def located(self) -> Reading:
        answer = self.answer
        if not self.is_open or self.owes_answer:
            return self.reading(silent=self.is_open)
        unfinished, entered = answer.unfinished or {}, answer.counts_on_device
        if answer.may_be_queued:
            entered |= {group: number - 1 for group, number in unfinished.items()}
        return replace(
            self.reading(),
            counts=entered,
            group_sizes=answer.sizes or {},
            place=hashlib.sha256("\n".join(answer.frames).encode()).hexdigest()[:12],
            is_in_debugger=any(frame.startswith("bdb:") for frame in answer.frames),
            unfinished=unfinished,
            waits_on_gpu=answer.waits_on_gpu,
        )

    def inspected(self, *, silent: bool) -> Reading:
        """If a timeout has aborted or ended the worker, report where it was waiting before that."""
        reading, before = self.reading(self.with_stack, silent=silent), self.before_timeout
        has_lost_position = reading.failure or reading.state in ("ended", "silent")
        if before and has_lost_position:
            return replace(
                reading,
                state="waiting",
                counts=before.counts_on_device,
                device_stuck=before.device_stuck,
                stack=before.stack,
            )
        if reading.state == "silent" and _WAITS_FOR_THE_GPU.search(self.dump):
            # The counts are from before the wait, and would make this rank look behind.
            return replace(reading, state="waiting", counts={})
        return reading

    def _is_starting(self) -> bool:
        answer = self.answer
        awaits_group = answer.counts is not None and not self.has_joined
        return answer.importing or not answer.modules or awaits_group

    def _is_held_up(self) -> bool:
        """Whether the worker waits for its peers. On gloo that needs a sleeping main thread.

        gloo's collectives run in the background, so one may be pending while the worker computes.
        """
        pending = self.answer.pending
        return pending == "device" or (pending == "host" and not self.was_computing)

    def _state(self, answer: _Answer, silent: bool) -> State:
        if not self.is_open:
            return "ended"
        if silent:
            return "stopped" if _status(self.process) in _STOPPED else "silent"
        return "waiting" if answer.waiting or answer.entered or answer.waits_on_gpu else "outside"


class SocketProbes:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.server, self.meter = LocalServer(self._serve), LocalMeter()
        self._probes: list[_Probe] = []
        self._transports: dict[int, Transport] = {}
        self._changed = Condition()
        self._inspecting = asyncio.Lock()

    def begin_round(self) -> dict[str, str]:
        # Only the probes of recoverable workers that have survived the last round are still open.
        self._probes[:] = [probe for probe in self._probes if probe.is_open]
        # Clear the last round's failure, or a survivor that is slow to answer would repeat it.
        for probe in self._probes:
            probe.answer = probe.answer.replace(failure=None, trainer=None)
            probe.before_timeout = None
        return {VARIABLE: self.server.variable}

    async def read(self) -> list[Reading]:
        probes = list(self._probes)
        for probe in probes:
            # Check before asking: the main thread may sleep on the GIL while the probe answers.
            probe.was_computing = probe.is_open and _status(probe.process) == psutil.STATUS_RUNNING
        await self._ask(probes, b"?")
        return [probe.reading() for probe in probes]

    async def locate(self) -> list[Reading]:
        probes = list(self._probes)
        async with self._inspecting:
            await self._ask(probes, b"w")
        return [probe.located() for probe in probes]

    async def _ask(self, probes: list[_Probe], question: bytes) -> None:
        for probe in probes:
            probe.ask(question)
        answered = self._changed.until(lambda: not any(p.is_open and p.owes_answer for p in probes))
        await within(ANSWER_WAIT, answered)

    async def inspect(self) -> list[Reading]:
        async with self._inspecting:
            return await self._inspect()

    async def _inspect(self) -> list[Reading]:
        probes = list(self._probes)
        for probe in probes:
            probe.with_stack, probe.dump = None, ""
            probe.ask(b"!")

        def silent() -> list[_Probe]:
            return [probe for probe in probes if probe.is_open and not probe.with_stack]

        if not await within(ANSWER_WAIT, self._changed.until(lambda: not silent())):
            for probe in silent():
                with contextlib.suppress(psutil.Error):
                    if probe.process:
                        probe.process.send_signal(STACK_SIGNAL)
            await asyncio.sleep(DUMP_WAIT)  # Nothing marks the end of faulthandler's output.
        return [probe.inspected(silent=probe in silent()) for probe in probes]

    def uncaught(self, rank: int) -> Uncaught | None:
        return next((p.uncaught for p in self._probes if p.rank == rank and p.uncaught), None)

    def has_trained(self) -> bool | None:
        if any(probe.has_trained for probe in self._probes):
            return True
        return False if any(not probe.was_blind for probe in self._probes) else None

    def transports(self) -> Mapping[int, Transport]:
        return self._transports

    def modules(self) -> tuple[list[tuple[int, int]], bool]:
        """Return each process's pid and count of modules, and whether any process is training."""
        answers = [(p.pid, p.answer) for p in self._probes if p.is_open and p.answer.modules]
        is_training = any(answer.shows_training for _, answer in answers)
        return [(pid, answer.modules) for pid, answer in answers], is_training

    async def imports(self) -> list[Recipe]:
        """Return what each worker has imported, sorted by rank, or nothing unless all answer."""
        probes = sorted((p for p in self._probes if p.is_open), key=lambda probe: probe.rank)
        for probe in probes:
            probe.imports = None
            probe.ask(b"i")
        answered = self._changed.until(lambda: all(p.imports or not p.is_open for p in probes))
        await within(IMPORTS_WAIT, answered)
        recipes = [probe.imports for probe in probes if probe.imports]
        for probe in probes:
            probe.imports = None
        return recipes if len(recipes) == len(probes) else []

    async def _serve(self, rank: int, pid: int, channel: Channel) -> None:
        probe = _Probe(rank, pid, channel)
        # A wrapper script may run one Python after another. Forget this rank's earlier processes,
        # except for whether they have trained.
        probe.has_trained = any(p.has_trained for p in self._probes if p.rank == rank)
        self._probes[:] = [p for p in self._probes if p.is_open or p.rank != rank]
        self._probes.append(probe)
        try:
            while line := await channel.readline():
                probe.update(line)
                if probe.transport:
                    self._transports[rank % self._workers] = probe.transport
                self._changed.notify()
        finally:
            probe.is_open = False
            self._changed.notify()


def _status(process: psutil.Process | None) -> str | None:
    """Return the status of the process's main thread, or None if the process is gone."""
    with contextlib.suppress(psutil.Error):
        return process.status() if process else None
    return None
