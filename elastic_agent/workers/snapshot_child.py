"""A child of the agent that works on the snapshots' memory, and exchanges messages with it."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from typing import Any

from elastic_agent.process.kept_process import KeptProcess, Program, own_command
from elastic_agent.process.streams import Stream
from elastic_agent.runtime.snapshot_server import messages
from rendezvous.util.aio import within

_LOOK_EVERY = 1.0


class SnapshotChild:
    def __init__(self, channel: socket.socket, output: Stream) -> None:
        self._channel, self._output = channel, output

    @property
    def last_words(self) -> str:
        return self._output.last_line() or "it was killed"

    def send(self, *message: object) -> None:
        with contextlib.suppress(OSError):
            messages.send(self._channel, message)

    async def receive(self, timeout: float) -> Any:
        """Return None once the child has died. Raise `TimeoutError` if it is silent for too long.

        Time in which the agent itself is suspended does not count.
        """
        while True:
            try:
                return json.loads(self._channel.recv(messages.LONGEST) or b"null")
            except ConnectionError:
                return None
            except BlockingIOError:
                if timeout <= 0:
                    raise TimeoutError from None
            if not await within(_LOOK_EVERY, readable(self._channel)):
                timeout -= _LOOK_EVERY


@contextlib.asynccontextmanager
async def snapshot_child(
    module: str, fds: Sequence[int], silence_limit: float
) -> AsyncIterator[SnapshotChild]:
    """Run the module's `main` with those descriptors. The child is killed at the block's end."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, contextlib.closing(Stream()) as output:
        with theirs:
            program = Program(
                own_command(module, theirs.fileno()),
                {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                {1: output.inlet, 2: output.inlet, **{fd: fd for fd in (theirs.fileno(), *fds)}},
            )
            process = KeptProcess(program, silence_limit)
        try:
            ours.setblocking(False)
            yield SnapshotChild(ours, output)
        finally:
            await process.stop(signal.SIGKILL, 0)


async def readable(connection: socket.socket) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
