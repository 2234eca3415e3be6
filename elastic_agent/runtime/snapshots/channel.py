"""A connection between two nodes, on which every byte is authenticated. Nothing is encrypted.

Each direction has one running HMAC-SHA256, keyed with the job's secret and both ends' nonces. Every
message ends with the HMAC of all that has been sent so far. So the bytes of tensors are vouched for
by the message after them, and nothing can be replayed, left out or reordered.
"""

import hmac
import json
import secrets
import socket
from collections.abc import Iterable
from typing import Any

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
        # The role is part of the key, so that an end cannot be answered with its own words.
        self._sent = hmac.new(secret.encode(), bytes([is_caller]) + ours + theirs, "sha256")
        self._received = hmac.new(secret.encode(), bytes([not is_caller]) + theirs + ours, "sha256")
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
        if not hmac.compare_digest(self._read(self._received.digest_size), self._received.digest()):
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
