"""A connection between two nodes, on which every byte is authenticated. Nothing is encrypted.

Each direction has one running BLAKE3 hash, keyed with the job's secret and both ends' nonces. Every
message ends with the hash of all that has been sent so far. So the bytes of tensors are vouched for
by the message after them, and nothing can be replayed, left out or reordered.

HMAC-SHA256 would take four times as long, and so most of a transfer's time.
"""

import json
import secrets
import socket
from collections.abc import Iterable
from typing import Any

from blake3 import blake3

_NONCE = 16
_LONGEST_MESSAGE = 256 << 20
_CHUNK = 1 << 20  # so that it is still in the CPU's cache when it is hashed


class Channel:
    def __init__(self, connection: socket.socket, secret: str, *, is_caller: bool) -> None:
        """Raise `ConnectionError` unless the other end has the secret too."""
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ours := secrets.token_bytes(_NONCE))
        theirs = self._read(_NONCE)
        key = blake3(secret.encode(), derive_key_context="torchrun-resilient snapshots").digest()
        # The role is hashed too, so that an end cannot be answered with its own words.
        self._sent = blake3(bytes([is_caller]) + ours + theirs, key=key)
        self._received = blake3(bytes([not is_caller]) + theirs + ours, key=key)
        connection.sendall(self._sent.digest())
        self._verify()

    def send(self, message: object) -> None:
        text = json.dumps(message).encode()
        self._sent.update(framed := len(text).to_bytes(4, "big") + text)
        self.socket.sendall(framed + self._sent.digest())

    def receive(self) -> Any:
        header = self._read(4)
        if (length := int.from_bytes(header, "big")) > _LONGEST_MESSAGE:
            raise ConnectionError("a message is too long")
        text = self._read(length)
        self._received.update(header + text)
        self._verify()
        return json.loads(text)

    def send_bytes(self, views: Iterable[memoryview]) -> None:
        for chunk in _chunks(views):
            self._sent.update(chunk)
            self.socket.sendall(chunk)

    def receive_bytes(self, views: Iterable[memoryview]) -> None:
        """They must not be trusted until the next message has been received."""
        for chunk in _chunks(views):
            self._fill(chunk)
            self._received.update(chunk)

    def _verify(self) -> None:
        expected = self._received.digest()
        if not secrets.compare_digest(self._read(len(expected)), expected):
            raise ConnectionError("its bytes are not signed with this job's secret")

    def _read(self, size: int) -> bytes:
        self._fill(view := memoryview(bytearray(size)))
        return bytes(view)

    def _fill(self, view: memoryview) -> None:
        while view:
            if not (count := self.socket.recv_into(view)):
                raise ConnectionError("the connection was closed")
            view = view[count:]


def _chunks(views: Iterable[memoryview]) -> Iterable[memoryview]:
    return (view[at : at + _CHUNK] for view in views for at in range(0, len(view), _CHUNK))
