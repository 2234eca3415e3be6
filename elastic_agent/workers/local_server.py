"""A Unix socket on which this agent's own workers reach it."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine

from elastic_agent.process.channel import Channel
from elastic_agent.runtime import local_channel
from rendezvous.util.aio import timeout

# A handler is given the worker's rank, its pid and the connection.
Handler = Callable[[int, int, Channel], Awaitable[None]]


class LocalServer:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._tasks: set[asyncio.Task[None]] = set()  # one that accepts, and one for each caller
        self.variable = local_channel.new_address()  # for the workers' environment

    def open(self) -> None:
        if not self._tasks:
            listener = local_channel.listen(self.variable)
            listener.setblocking(False)
            self._start(self._accept(listener), then=listener.close)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Coroutine[None, None, None], then: Callable[[], None]) -> None:
        """`then` is called even if the task is cancelled before it begins."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: then())

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Descriptors have run out for now. The caller stays queued.
                await asyncio.sleep(1)
            else:
                channel = Channel(connection)
                self._start(self._answer(_peer_pid(connection), channel), then=channel.close)

    async def _answer(self, pid: int, channel: Channel) -> None:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            async with timeout(60):
                rank = local_channel.rank_in(await channel.readline(), self.variable)
            await self._handler(rank, pid, channel)


def _peer_pid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])
