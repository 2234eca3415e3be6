"""A socket on which this agent's own workers reach it."""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable

from rendezvous.util.aio import timeout

LONGEST_LINE = 4 << 20

# A handler is given the worker's rank, its pid and the connection.
Handler = Callable[[int, int, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class LocalServer:
    """An abstract Unix socket. A caller's first line must be the token and its rank."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._address = f"torchrun-resilient-{secrets.token_hex(8)}"
        self._token = secrets.token_hex(16)
        self._server: asyncio.Server | None = None
        self._callers: set[asyncio.StreamWriter] = set()
        self.variable = f"{self._address}:{self._token}"  # the value that tells workers of it

    async def open(self) -> None:
        self._server = self._server or await asyncio.start_unix_server(
            self._answer, f"\0{self._address}", limit=LONGEST_LINE
        )

    def close(self) -> None:
        for caller in self._callers:
            caller.close()
        if self._server:
            self._server.close()
            self._server = None

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._callers.add(writer)
        failures = (OSError, ValueError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*failures):
            async with timeout(60):
                token, rank = (await reader.readline()).split()
            if secrets.compare_digest(token, self._token.encode()):
                await self._handler(int(rank), _peer_pid(writer), reader, writer)
        self._callers.discard(writer)


def _peer_pid(writer: asyncio.StreamWriter) -> int:
    connection = writer.get_extra_info("socket")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])
