"""The agent's end of the probes in its workers (`runtime/boot/_resilient_probe.py`)."""

import asyncio
import contextlib
import secrets
import socket
import struct

import psutil
from pydantic import ValidationError

from elastic_agent.runtime.boot._resilient_probe import STACK_SIGNAL, VARIABLE
from elastic_agent.vigil import Reading
from rendezvous.aio import Bell, within
from rendezvous.records import Part, State

# A probe that takes longer than this to answer is silent: its process is stopped or holds the GIL.
ANSWER_WAIT = 0.5
DUMP_WAIT = 0.2
LONGEST_LINE = 1 << 20


class _Answer(Part):
    beats: int
    modules: int
    step: int = 0
    waiting: bool
    counts: dict[str, int] | None = None
    statuses: tuple[tuple[int, int], ...] = ()
    timeout: float | None = None
    stack: str = ""


class _Probe:
    """One Python process. A wrapper script may start several for one rank."""

    def __init__(self, rank: int, process: psutil.Process, writer: asyncio.StreamWriter) -> None:
        self.rank, self.process, self._writer = rank, process, writer
        self.answer = _Answer(beats=0, modules=0, waiting=False)
        self.owes_answer = False
        self.has_joined = False  # it has been seen in torch.distributed, or to call heartbeat()
        self.dump = ""
        self.is_open = True

    def ask(self, question: bytes) -> None:
        if self.is_open and (not self.owes_answer or question == b"!"):
            self.owes_answer = True
            self._writer.write(question)

    def take_in(self, line: bytes) -> None:
        try:
            self.answer = answer = _Answer.model_validate_json(line)
        except ValidationError:
            self.dump = (self.dump + line.decode(errors="replace"))[:LONGEST_LINE]
        else:
            self.owes_answer = False
            self.has_joined |= bool(answer.counts or answer.waiting or answer.beats)

    def reading(self, *, silent: bool = False) -> Reading:
        answer = self.answer
        counts = answer.counts or {}
        return Reading(
            rank=self.rank,
            progress=(
                self.process.pid,
                answer.modules,
                answer.beats,
                *counts.values(),
                *answer.statuses,
            ),
            has_joined=self.has_joined,
            counts=counts,
            state=self._state(silent),
            step=answer.step,
            timeout=answer.timeout,
            stack=self.dump.strip() if silent else answer.stack if self.is_open else "",
        )

    def _state(self, silent: bool) -> State:
        if not self.is_open:
            return "ended"
        if silent:
            return "stopped" if _is_stopped(self.process) else "silent"
        return "waiting" if self.answer.waiting else "outside"

    def close(self) -> None:
        self.is_open = False
        self._writer.close()


class SocketProbes:
    """Listens on an abstract Unix socket, and talks only to those who know its token."""

    def __init__(self) -> None:
        self._address = f"torchrun-resilient-{secrets.token_hex(8)}"
        self._token = secrets.token_hex(16)
        self._probes: list[_Probe] = []
        self._changed = Bell()
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        self._server = await asyncio.start_unix_server(
            self._converse, f"\0{self._address}", limit=LONGEST_LINE
        )

    def close(self) -> None:
        for probe in self._probes:
            probe.close()
        if self._server:
            self._server.close()

    def begin_round(self) -> dict[str, str]:
        self._probes[:] = [probe for probe in self._probes if probe.is_open]  # The survivors.
        return {VARIABLE: f"{self._address}:{self._token}"}

    async def read(self) -> list[Reading]:
        probes = list(self._probes)
        for probe in probes:
            probe.ask(b"?")
        answered = self._changed.until(lambda: not any(p.is_open and p.owes_answer for p in probes))
        await within(ANSWER_WAIT, answered)
        return [probe.reading() for probe in probes]

    async def inspect(self) -> list[Reading]:
        probes = list(self._probes)
        for probe in probes:
            probe.answer, probe.dump = probe.answer.but(stack=""), ""
            probe.ask(b"!")

        def silent() -> list[_Probe]:
            return [probe for probe in probes if probe.is_open and not probe.answer.stack]

        if not await within(ANSWER_WAIT, self._changed.until(lambda: not silent())):
            for probe in silent():
                with contextlib.suppress(psutil.Error):
                    probe.process.send_signal(STACK_SIGNAL)
            await asyncio.sleep(DUMP_WAIT)  # Nothing marks the end of faulthandler's output.
        return [probe.reading(silent=probe in silent()) for probe in probes]

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        failures = (OSError, ValueError, psutil.Error, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*failures):
            token, rank = (await asyncio.wait_for(reader.readline(), 60)).split()
            if not secrets.compare_digest(token, self._token.encode()):
                return
            probe = _Probe(int(rank), psutil.Process(_peer_pid(writer)), writer)
            # A wrapper script may run many, one after another.
            self._probes[:] = [p for p in self._probes if p.is_open or p.rank != probe.rank]
            self._probes.append(probe)
            try:
                while line := await reader.readline():
                    probe.take_in(line)
                    self._changed.ring()
            finally:
                probe.is_open = False
                self._changed.ring()


def _peer_pid(writer: asyncio.StreamWriter) -> int:
    connection = writer.get_extra_info("socket")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])


def _is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
