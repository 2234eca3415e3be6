"""A port that is open for as long as an agent's process lives.

The kernel closes a dead process's connections at once, long before its lease ends. A beacon sends
its agent's id and reads nothing, so whoever connects to it cannot influence the job.
"""

import asyncio
import contextlib
import resource
from typing import Protocol

import tenacity

from rendezvous.records import Endpoint
from rendezvous.util.aio import timeout
from rendezvous.util.net import keep_alive, listen

# Many agents try to watch the arbiter's beacon. It accepts this many, which is enough.
MAX_WATCHERS = 16
HANDSHAKE_TIMEOUT = 10.0
# The arbiter keeps this many descriptors for other uses. If that leaves too few to watch every
# agent, the deaths of the rest are noticed by their leases.
RESERVED_FILES = 512


class Beacon(Protocol):
    port: int

    async def until_refused(self, endpoint: Endpoint, agent: str) -> None:
        """Return once `agent` has answered at `endpoint`, and later refuses a new connection."""


class TcpBeacon:
    def __init__(self, agent: str) -> None:
        self._greeting = _greeting(agent)
        self._socket = listen()
        self._server: asyncio.Server | None = None
        self._watchers: set[asyncio.BaseTransport] = set()
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._calls = asyncio.Semaphore(max(MAX_WATCHERS, files - RESERVED_FILES))
        self.port: int = self._socket.getsockname()[1]

    async def open(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Greeter(self._greeting, self._watchers), sock=self._socket
        )

    def close(self) -> None:
        (self._server or self._socket).close()
        for transport in list(self._watchers):
            transport.close()

    async def until_refused(self, endpoint: Endpoint, agent: str) -> None:
        was_reached = False

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type((OSError, EOFError, asyncio.TimeoutError)),
            wait=tenacity.wait_exponential(multiplier=0.01, max=60),
        )
        async def call() -> bool:
            """True once a call has been answered and has ended. False if it is refused."""
            try:
                await _stay_connected(endpoint, _greeting(agent))
            except ConnectionRefusedError:
                if was_reached:
                    return False
                # A port that has never answered may be behind a firewall, so this shows no death.
                raise
            return True

        async with self._calls:
            while await call():
                was_reached = True


def _greeting(agent: str) -> bytes:
    return f"torchrun-resilient {agent}\n".encode()


async def _stay_connected(endpoint: Endpoint, greeting: bytes) -> None:
    with contextlib.ExitStack() as stack:
        async with timeout(HANDSHAKE_TIMEOUT):
            reader, writer = await asyncio.open_connection(endpoint.address, endpoint.port)
            stack.callback(writer.close)
            if await reader.readexactly(len(greeting)) != greeting:
                raise ConnectionError("somebody else has this port")
        with contextlib.suppress(OSError):
            keep_alive(writer)
            await reader.read(1)


class _Greeter(asyncio.Protocol):
    def __init__(self, greeting: bytes, watchers: set[asyncio.BaseTransport]) -> None:
        self._greeting, self._watchers = greeting, watchers

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        if len(self._watchers) >= MAX_WATCHERS:
            transport.close()
            return
        self._watchers.add(transport)
        keep_alive(transport)
        transport.write(self._greeting)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchers.discard(self._transport)
