"""A connection between two nodes, on which every byte is authenticated. Nothing is encrypted.

Each direction has one running BLAKE3 hash, keyed with a shared secret and both ends' nonces. Every
message ends with the hash of all that has been sent so far. So tensor bytes are authenticated by
the message after them, and nothing can be replayed, left out or reordered. HMAC-SHA256 would be
four times as slow, and take most of a transfer's time.
"""

import json
import secrets
import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from blake3 import blake3

from elastic_agent.runtime.snapshots.pacing import PacedSender, path_delay

if TYPE_CHECKING:  # The snapshot server starts faster without importing asyncio.
    import asyncio

_NONCE, _HEADER, _SIGNATURE = 16, 4, 32
_LONGEST_MESSAGE = 256 << 20
_CHUNK = 1 << 20  # small enough to be still in the CPU's cache when it is hashed


class WrongKeyError(ConnectionError):
    """The other end does not have the secret."""


class _Signer:
    """One end's running hashes."""

    def __init__(self, secret: str, ours: bytes, theirs: bytes, *, is_caller: bool) -> None:
        key = blake3(secret.encode(), derive_key_context="torchrun-resilient snapshots").digest()
        # The role is hashed too, so that an end's own messages cannot be reflected back to it.
        self.sent = blake3(bytes([is_caller]) + ours + theirs, key=key)
        self.received = blake3(bytes([not is_caller]) + theirs + ours, key=key)

    def frame(self, message: object) -> bytes:
        text = json.dumps(message).encode()
        self.sent.update(framed := len(text).to_bytes(_HEADER, "big") + text)
        return framed + self.sent.digest()

    def length_after(self, header: bytes, longest: int = _LONGEST_MESSAGE) -> int:
        """Return how many more bytes the frame has."""
        if (length := int.from_bytes(header, "big")) > longest:
            raise ConnectionError("a message is too long")
        self.received.update(header)
        return length + _SIGNATURE

    def verified(self, signed: bytes) -> bytes:
        self.received.update(text := signed[:-_SIGNATURE])
        if not secrets.compare_digest(signed[-_SIGNATURE:], self.received.digest()):
            raise WrongKeyError("its bytes are not signed with this job's key")
        return text


class Channel:
    def __init__(self, connection: socket.socket, secret: str, *, is_caller: bool) -> None:
        """Raise `ConnectionError` unless the other end has the secret too."""
        self.socket = connection
        self.on_bytes: Callable[[int], None] = lambda count: None  # as they are sent or received
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ours := secrets.token_bytes(_NONCE))
        self._signer = _Signer(secret, ours, self._read(_NONCE), is_caller=is_caller)
        connection.sendall(self._signer.sent.digest())
        self._signer.verified(self._read(_SIGNATURE))
        self._path_delay = path_delay(connection)

    @classmethod
    def calling(cls, connection: socket.socket, service: str, secret: str) -> "Channel":
        """Open a channel to a service on an agent's port."""
        connection.sendall(f"{service}\n".encode())
        return cls(connection, secret, is_caller=True)

    def send(self, message: object) -> None:
        PacedSender(self.socket, self._path_delay).send(memoryview(self._signer.frame(message)))

    def receive(self) -> Any:
        length = self._signer.length_after(self._read(_HEADER))
        return json.loads(self._signer.verified(self._read(length)))

    def send_bytes(self, views: Iterable[memoryview]) -> None:
        sender = PacedSender(self.socket, self._path_delay)
        for chunk in _chunks(views):
            self._signer.sent.update(chunk)
            sender.send(chunk)
            self.on_bytes(len(chunk))

    def receive_bytes(self, views: Iterable[memoryview]) -> None:
        """Fill `views`. Do not trust the bytes until the next message has been received."""
        for chunk in _chunks(views):
            self._fill(chunk)
            self._signer.received.update(chunk)

    def _read(self, size: int) -> bytes:
        self._fill(view := memoryview(bytearray(size)))
        return bytes(view)

    def _fill(self, view: memoryview) -> None:
        while view:
            if not (count := self.socket.recv_into(view)):
                raise ConnectionError("the connection was closed")
            view = view[count:]
            self.on_bytes(count)


class AsyncChannel:
    """Either end of a `Channel`, for use in an event loop."""

    def __init__(
        self, reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter", signer: _Signer
    ) -> None:
        self._reader, self._writer, self._signer = reader, writer, signer

    @classmethod
    async def accept(
        cls, reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter", secret: str
    ) -> "AsyncChannel":
        return await cls._open(reader, writer, secret, is_caller=False)

    @classmethod
    async def call(
        cls, reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter", secret: str
    ) -> "AsyncChannel":
        return await cls._open(reader, writer, secret, is_caller=True)

    @classmethod
    async def _open(
        cls,
        reader: "asyncio.StreamReader",
        writer: "asyncio.StreamWriter",
        secret: str,
        *,
        is_caller: bool,
    ) -> "AsyncChannel":
        writer.write(ours := secrets.token_bytes(_NONCE))
        signer = _Signer(secret, ours, await reader.readexactly(_NONCE), is_caller=is_caller)
        writer.write(signer.sent.digest())
        signer.verified(await reader.readexactly(_SIGNATURE))
        return cls(reader, writer, signer)

    async def send(self, message: object) -> None:
        self._writer.write(self._signer.frame(message))
        await self._writer.drain()

    async def receive(self, longest: int = _LONGEST_MESSAGE) -> Any:
        length = self._signer.length_after(await self._reader.readexactly(_HEADER), longest)
        return json.loads(self._signer.verified(await self._reader.readexactly(length)))


def _chunks(views: Iterable[memoryview]) -> Iterable[memoryview]:
    return (view[at : at + _CHUNK] for view in views for at in range(0, len(view), _CHUNK))
