"""The calls between agents when one of them has lost etcd: one signed line of JSON each way."""

import asyncio
import contextlib
import hmac
import json
import socket
from collections.abc import Callable
from typing import Protocol

from rendezvous.core.takeover import Answer, Call
from rendezvous.core.timing import Timing
from rendezvous.records import Endpoint, FrozenModel
from rendezvous.settings import Settings
from rendezvous.util.aio import forever, timeout
from rendezvous.util.net import listen

READ_WAIT = 5.0


class Peers(Protocol):
    """One agent's end of the calls."""

    peer_port: int

    async def answer_calls(self, answer: Callable[[Call], Answer]) -> None:
        """Until cancelled."""

    async def call(self, peer: Endpoint, call: Call) -> Answer:
        """Raises `OSError`, which is `ConnectionRefusedError` if that agent's process is gone."""

    def sign_with(self, secret: Callable[[], str]) -> None:
        """From now on, talk only to agents for which `secret` returns the same."""


async def ask(peers: Peers, timing: Timing, peer: Endpoint, call: Call) -> Answer:
    """As `Peers.call`, but also raises `OSError` if no answer comes in time."""
    try:
        async with timeout(timing.peer_timeout):
            return await peers.call(peer, call)
    except asyncio.TimeoutError:
        raise OSError("no answer") from None


class PeerCalls:
    def __init__(self, settings: Settings) -> None:
        """The signature keeps out other jobs, and whoever lacks the etcd's password."""
        password = settings.login.password if settings.login else None
        self._job = [settings.keys.root, settings.submission]
        self._secret: Callable[[], str | None] = lambda: password
        self._socket = listen()
        self.peer_port: int = self._socket.getsockname()[1]

    def close(self) -> None:
        self._socket.close()

    def sign_with(self, secret: Callable[[], str]) -> None:
        self._secret = secret

    async def answer_calls(self, answer: Callable[[Call], Answer]) -> None:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            errors = (OSError, ValueError, asyncio.TimeoutError)
            with contextlib.closing(writer), contextlib.suppress(*errors):
                async with timeout(READ_WAIT):
                    call = Call.model_validate_json(self._verified(await reader.readline()))
                writer.write(self._signed(answer(call)))

        # The server closes its socket, and the port must stay open while the process lives.
        server = await asyncio.start_server(
            serve, sock=self._socket.dup(), backlog=socket.SOMAXCONN
        )
        with contextlib.closing(server):
            await forever()

    async def call(self, peer: Endpoint, call: Call) -> Answer:
        reader, writer = await asyncio.open_connection(peer.address, peer.port)
        with contextlib.closing(writer):
            writer.write(self._signed(call))
            try:
                return Answer.model_validate_json(self._verified(await reader.readline()))
            except ValueError:
                raise ConnectionError("no agent of this job has answered") from None

    def _signed(self, message: FrozenModel) -> bytes:
        text = message.model_dump_json(exclude_none=True).encode()
        return b"%s %s\n" % (self._signature(text), text)

    def _verified(self, line: bytes) -> bytes:
        signature, _, text = line.rstrip().partition(b" ")
        if not hmac.compare_digest(signature, self._signature(text)):
            raise ValueError("the signature is wrong")
        return text

    def _signature(self, text: bytes) -> bytes:
        key = json.dumps([*self._job, self._secret()]).encode()
        return hmac.digest(key, text, "sha256").hex().encode()
