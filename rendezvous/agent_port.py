"""The one port on which an agent serves the other agents.

A caller's first line names a service. Each service makes its own check of who is calling.
"""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from rendezvous.errors import UsageError
from rendezvous.util.aio import timeout
from rendezvous.util.net import Ports

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

# A caller has this long to name a service, and as long again to show who it is.
GREETING_WAIT = 5.0


class AgentPort:
    def __init__(self, number: int) -> None:
        self.number = number
        self._services: dict[bytes, tuple[Handler, set[asyncio.Task[object]]]] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, ports: Ports) -> AsyncIterator["AgentPort"]:
        """Listen for the block. Peers take a refused call to mean that this agent has died."""
        try:
            listener = ports.listen()
        except OSError as error:
            raise UsageError(f"cannot listen for the other agents: {error.strerror}.") from None
        port = cls(listener.getsockname()[1])
        server = await asyncio.start_server(port._dispatch, sock=listener, backlog=socket.SOMAXCONN)
        with contextlib.closing(server):
            yield port

    @contextlib.contextmanager
    def serving(self, service: str, handler: Handler) -> Iterator[None]:
        """Pass the callers of `service` to `handler`. The block's end closes their connections."""
        calls: set[asyncio.Task[object]] = set()
        self._services[_first_line(service)] = handler, calls
        try:
            yield
        finally:
            del self._services[_first_line(service)]
            for call in calls:
                call.cancel()

    async def _dispatch(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs an error if a server's task ends by being cancelled.
        expected = (OSError, EOFError, ValueError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*expected):
            async with timeout(GREETING_WAIT):
                line = await reader.readline()
            if line in self._services and (call := asyncio.current_task()):
                handler, calls = self._services[line]
                calls.add(call)
                call.add_done_callback(calls.discard)
                await handler(reader, writer)


async def call_service(
    address: str, port: int, service: str
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect to a service on another agent's port. An agent that lacks it hangs up."""
    reader, writer = await asyncio.open_connection(address, port)
    writer.write(_first_line(service))
    return reader, writer


def private_name(service: str, agent: str) -> str:
    """Return a service name that only readers of etcd know, as it needs the agent's random id.

    A secret name is enough protection for a service that holds no data and changes nothing.
    """
    return hmac.new(agent.encode(), service.encode(), "sha256").hexdigest()


def _first_line(service: str) -> bytes:
    return f"{service}\n".encode()
