"""A connection that stays open for as long as an agent's process lives.

The kernel closes a dead process's connections at once, long before its lease ends. A beacon sends
a greeting and then nothing, so whoever connects to it cannot influence the job.
"""

import asyncio
import contextlib
import resource
from typing import Protocol

import tenacity

from rendezvous.agent_port import AgentPort, call_service, private_name
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import timeout
from rendezvous.util.net import keep_alive

# Many agents try to watch the arbiter's beacon, but a few are enough to notice its death.
MAX_WATCHERS = 16
HANDSHAKE_TIMEOUT = 10.0
# File descriptors kept for other uses. An agent that goes unwatched for that still has its lease.
RESERVED_FILES = 512


class Beacon(Protocol):
    async def until_refused(self, endpoint: Endpoint, agent: str) -> None:
        """Return once `agent` has answered at `endpoint`, and later refuses a new connection."""


class TcpBeacon:
    def __init__(self, agent: str) -> None:
        self._agent = agent
        self.watchers = 0
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._calls = asyncio.Semaphore(max(MAX_WATCHERS, files - RESERVED_FILES))

    def serving(self, port: AgentPort) -> contextlib.AbstractContextManager[None]:
        return port.serving(private_name("beacon", self._agent), self._greet)

    async def until_refused(self, endpoint: Endpoint, agent: str) -> None:
        failure = tenacity.retry_if_exception_type((OSError, EOFError, asyncio.TimeoutError))
        unrefused = tenacity.retry_if_not_exception_type(ConnectionRefusedError)
        retrying = tenacity.AsyncRetrying(wait=tenacity.wait_exponential(multiplier=0.01, max=60))
        async with self._calls:
            # A port that has never answered may be behind a firewall, so its refusal is no death.
            await retrying.copy(retry=failure)(_stay_connected, endpoint, agent)
            with contextlib.suppress(ConnectionRefusedError):
                while True:
                    await retrying.copy(retry=failure & unrefused)(_stay_connected, endpoint, agent)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.watchers >= MAX_WATCHERS:
            return
        self.watchers += 1
        try:
            keep_alive(writer)
            writer.write(_greeting(self._agent))
            await reader.read(1)
        finally:
            self.watchers -= 1


def _greeting(agent: str) -> bytes:
    return private_name("beacon's greeting", agent).encode()


async def _stay_connected(endpoint: Endpoint, agent: str) -> None:
    service, greeting = private_name("beacon", agent), _greeting(agent)
    with contextlib.ExitStack() as stack:
        async with timeout(HANDSHAKE_TIMEOUT):
            reader, writer = await call_service(endpoint.address, endpoint.port, service)
            stack.callback(writer.close)
            if await reader.readexactly(len(greeting)) != greeting:
                raise ConnectionError("somebody else has this port")
        with contextlib.suppress(OSError):
            keep_alive(writer)
            await reader.read(1)
