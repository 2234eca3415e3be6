"""The shared memory with a seat's snapshots, and the agent's child processes that work on it."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any

from elastic_agent.process.channel import Channel
from elastic_agent.process.kept_process import KeptProcess, Program, own_command
from elastic_agent.process.streams import Stream
from elastic_agent.runtime.snapshot_server.client import STEP_BYTES
from elastic_agent.runtime.snapshots.buffer import round_of, step_of, update_of
from elastic_agent.runtime.snapshots.buffers import PER_RANK, Buffers
from elastic_agent.runtime.snapshots.memory import HEADROOM
from rendezvous.records.state import BufferSizes, HeldSnapshot
from rendezvous.util.net import Ports
from rendezvous.util.text import duration, printable

log = logging.getLogger(__name__)

_POLL_INTERVAL = 1.0


class SnapshotMemory:
    """Belongs to the agent, so that the snapshots outlast every worker, child and round."""

    def __init__(self, per_seat: int, ports: Ports) -> None:
        self.for_peers = ports.listen()  # Other nodes fetch snapshots and send copies here.
        self.steps = os.memfd_create("steps")
        self.fingerprints = os.memfd_create("fingerprints")
        self.buffers = [
            [os.memfd_create("snapshot") for _ in range(PER_RANK)] for _ in range(per_seat)
        ]
        self.files = [self.steps, self.fingerprints, *(fd for fds in self.buffers for fd in fds)]

    def last_step(self) -> int:
        return max(map(self.step_of, range(len(self.buffers))))

    def step_of(self, local_rank: int) -> int:
        return int.from_bytes(os.pread(self.steps, STEP_BYTES, STEP_BYTES * local_rank), "big")

    def sizes(self) -> BufferSizes:
        ranks = [Buffers(fds) for fds in self.buffers]
        own = max(buffer.capacity for buffers in ranks for buffer in buffers.own)
        copies = max(buffer.capacity for buffers in ranks for buffer in buffers.copies)
        return BufferSizes(own=max(0, own - HEADROOM), copies=max(0, copies - HEADROOM))

    def whole_seats(self, state_number: int) -> tuple[HeldSnapshot, ...]:
        """Return the snapshots of the given `State` that are here for every rank of some seat."""
        per_seat = len(self.buffers)
        parts = {
            (label.rank, label.version)
            for fds in self.buffers
            for label in Buffers(fds).whole()
            if label.series.endswith(f"/{state_number}")
        }
        ranks = Counter((rank // per_seat, version) for rank, version in parts)
        return tuple(
            HeldSnapshot(
                seat=seat,
                version=version,
                step=step_of(version),
                round=round_of(version),
                update=update_of(version),
            )
            for (seat, version), count in sorted(ranks.items())
            if count == per_seat
        )

    def close(self) -> None:
        self.for_peers.close()
        for fd in self.files:
            os.close(fd)


class SnapshotChild:
    def __init__(self, process: KeptProcess, channel: Channel, output: Stream) -> None:
        self.process, self._channel, self._output = process, channel, output

    @property
    def why_ended(self) -> str:
        """The child's error. Without one, its last line would be some unrelated warning."""
        tail = self._output.tail()
        has_error = "Traceback (most recent call last)" in tail or "terminate called" in tail
        return self._output.last_line() if has_error else "it was killed"

    def send(self, *message: object) -> None:
        self._channel.send(message)

    async def receive(self, timeout: float) -> Any:
        """Return the next message, or None once the child has died.

        Raises `TimeoutError` after `timeout` seconds, not counting time when the agent is
        suspended.
        """
        # One read spans all the waits, because cancelling a read can lose its data.
        reading = asyncio.create_task(self._channel.readline())
        try:
            while not (await asyncio.wait([reading], timeout=_POLL_INTERVAL))[0]:
                if (timeout := timeout - _POLL_INTERVAL) <= 0:
                    raise TimeoutError
            return json.loads(reading.result() or b"null")
        finally:
            reading.cancel()


@contextlib.asynccontextmanager
async def snapshot_child(
    module: str, fds: Sequence[int], silence_limit: float
) -> AsyncIterator[SnapshotChild]:
    """Run the module's `main` in a child that inherits `fds`. Kill it when the block ends."""
    ours, theirs = socket.socketpair()
    with contextlib.closing(Channel(ours)) as channel, contextlib.closing(Stream()) as output:
        with theirs:
            program = Program(
                own_command(module, theirs.fileno()),
                {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                {1: output.inlet, 2: output.inlet, **{fd: fd for fd in (theirs.fileno(), *fds)}},
            )
            process = KeptProcess(program, silence_limit)
        try:
            yield SnapshotChild(process, channel, output)
        finally:
            await process.stop(signal.SIGKILL, 0)


async def readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)


async def hang_up_on_callers(listener: socket.socket) -> None:
    """Hanging up makes a worker fail, so that the next round starts a new snapshot server."""
    while True:
        await readable(listener)
        listener.accept()[0].close()


async def outcome_of_save(child: SnapshotChild, timeout: float) -> tuple[bool, str]:
    """Return whether the child has published the checkpoint, and its error or "".

    Only torch's metadata follows the publishing, so a later error is only a warning.
    """
    is_published, error = False, None
    try:
        while error is None:
            match await child.receive(timeout):
                case ["published"]:
                    is_published = True
                case ["warning", str(text)]:
                    log.warning("%s.", printable(text))
                case ["done", str(text)]:
                    error = text
                case None:
                    error = f"the process that saves has ended ({child.why_ended})"
    except TimeoutError:
        error = f"the save has made no progress for {duration(timeout)}"
    if is_published and error:
        log.warning("the checkpoint is saved, but lacks torch's .metadata: %s.", printable(error))
    return is_published, "" if is_published else error


async def cancel(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
