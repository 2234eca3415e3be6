"""The TCPStore of a round, which seat 0's agent hosts.

Any agent may be given seat 0, so each listens on a port before it reports that it is ready. No
other process can then take the port, and early workers wait in its backlog instead of backing off.
"""

import asyncio
import socket
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from rendezvous.errors import UsageError
from rendezvous.util.net import Ports

if TYPE_CHECKING:
    from torch.distributed import TCPStore

STORE_TIMEOUT = timedelta(seconds=300)


class RoundStore(Protocol):
    async def reserve(self) -> int:
        """Hold a port for the next round. The last round's store stays up for slower peers."""

    async def serve(self) -> None:
        """Serve a new, empty store on the port that was last reserved."""

    async def retire(self) -> None:
        """Close the store of a round whose workers are all gone."""


class TcpRoundStore:
    def __init__(self, ports: Ports, fixed_port: int = 0) -> None:
        self._ports, self._fixed_port = ports, fixed_port
        self._socket: socket.socket | None = None
        self.store: TCPStore | None = None

    async def reserve(self) -> int:
        if self._socket:
            self._socket.close()
        if self._fixed_port:
            await self.retire()
        try:
            self._socket = self._ports.listen(self._fixed_port)
        except OSError as error:
            where = f" on port {self._fixed_port}" if self._fixed_port else ""
            fix = " Give another --master-port, or none to have one picked." if where else ""
            problem = f"cannot listen{where} for the workers' store: {error.strerror}."
            raise UsageError(problem + fix) from None
        port: int = self._socket.getsockname()[1]
        return port

    async def serve(self) -> None:
        assert self._socket, "serve() follows reserve()"
        listener, self._socket = self._socket, None
        await self.retire()
        self.store = await asyncio.to_thread(_serve_on, listener)

    async def retire(self) -> None:
        last_reference = [self.store]
        self.store = None
        # The TCPStore's destructor waits for a thread, so it must not run on the event loop.
        await asyncio.to_thread(last_reference.clear)

    def close(self) -> None:
        self.store = None
        if self._socket:
            self._socket.close()


def _serve_on(listener: socket.socket) -> "TCPStore":
    from torch.distributed import TCPStore

    port, descriptor = listener.getsockname()[1], listener.detach()
    options: dict[str, Any] = {"timeout": STORE_TIMEOUT, "wait_for_workers": False}
    serve = partial(TCPStore, "localhost", port, is_master=True, master_listen_fd=descriptor)
    try:
        return serve(**options)
    except NotImplementedError:  # In torch 2.6, only the older server takes a socket.
        return serve(**options, use_libuv=False)
