"""Messages between the processes of one node: a line of JSON each, on a Unix stream socket.

`LocalChannel` blocks, and serves workers and snapshot servers. The agent's end of the same
protocol is `process.channel.Channel`, which runs in the event loop.

An address is "name:token". Any local user can connect to the abstract socket of that name, so a
worker's first line is a greeting with the token and its rank.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from typing import Any

LONGEST_LINE = 4 << 20
READ_SIZE = 1 << 16
_MOST_DESCRIPTORS = 8  # in one message


def new_address() -> str:
    return f"torchrun-resilient-{secrets.token_hex(8)}:{secrets.token_hex(16)}"


def listen(address: str) -> socket.socket:
    return socket.create_server(f"\0{address.partition(':')[0]}", family=socket.AF_UNIX)


def rank_in(greeting: bytes, address: str) -> int:
    """Return the caller's rank. Raise `ValueError` unless the caller knows the address's token."""
    token, rank = greeting.split()
    if not secrets.compare_digest(token, address.partition(":")[2].encode()):
        raise ValueError("the token is wrong")
    return int(rank)


def encode(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


class LineBuffer:
    def __init__(self) -> None:
        self.unread = b""

    def pop(self) -> bytes:
        """Remove and return the first whole line, or return b"" if more must be read first."""
        if (end := self.unread.find(b"\n") + 1) == 0 and len(self.unread) > LONGEST_LINE:
            raise ValueError("the line is too long")
        line, self.unread = self.unread[:end], self.unread[end:]
        return line


class LocalChannel:
    """Any thread may send or `shut_down`. Only one thread at a time may receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The script may have set a default.
        self.socket, self._lines, self._sending = connection, LineBuffer(), threading.Lock()

    @classmethod
    def connect(cls, address: str, rank: int) -> "LocalChannel":
        """Connect as the worker with this rank."""
        name, _, token = address.partition(":")
        channel = cls(socket.socket(socket.AF_UNIX))
        try:
            channel.socket.connect(f"\0{name}")
        except OSError:
            channel.close()
            raise
        with contextlib.suppress(ConnectionError):  # The first exchange will show the hang-up.
            channel.socket.sendall(f"{token} {rank}\n".encode(), socket.MSG_NOSIGNAL)
        return channel

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        line = encode(message)
        with self._sending:
            sent = socket.send_fds(self.socket, [line], fds) if fds else 0
            if sent < len(line):
                self.socket.sendall(line[sent:], socket.MSG_NOSIGNAL)

    def receive(self, fds: list[int] | None = None) -> Any:
        """Return the next message, or None after a hang-up. Add its descriptors to `fds`."""
        return json.loads(self.readline(fds) or b"null")

    def readline(self, fds: list[int] | None = None) -> bytes:
        while not (line := self._lines.pop()):
            if fds is None:
                data = self.socket.recv(READ_SIZE)
            else:
                data, received, _, _ = socket.recv_fds(self.socket, READ_SIZE, _MOST_DESCRIPTORS)
                fds += received
                for fd in received:
                    os.set_inheritable(fd, False)
            if not data:
                break
            self._lines.unread += data
        return line

    def shut_down(self) -> None:
        """Wake every thread that is blocked on this channel."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
