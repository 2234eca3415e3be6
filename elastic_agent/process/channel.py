"""Lines on a socket, to and from a process that may exit at any moment."""

import asyncio
import json
import socket
from contextlib import suppress

LONGEST_LINE = 4 << 20


class Channel:
    """All that the other end has sent can be read, whatever becomes of what is sent to it.

    Not asyncio's streams: when a write fails, they discard what has not been read yet, and a
    message that crosses the process's exit would lose its last reports.
    """

    def __init__(self, connection: socket.socket) -> None:
        """Take `connection` over."""
        connection.setblocking(False)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._unsent = b""
        self._unread = b""

    def write(self, data: bytes) -> None:
        if self._socket.fileno() >= 0:
            self._unsent += data
            self._push()

    def send(self, message: object) -> None:
        """Write a line of JSON."""
        self.write(json.dumps(message).encode() + b"\n")

    async def readline(self) -> bytes:
        """Return b"" once no whole line is left to come. One that is too long is a ValueError."""
        while b"\n" not in self._unread:
            if len(self._unread) > LONGEST_LINE:
                raise ValueError("the line is too long")
            try:
                data = await self._loop.sock_recv(self._socket, 1 << 16)
            except ConnectionError:
                return b""
            if not data:
                return b""
            self._unread += data
        line, newline, self._unread = self._unread.partition(b"\n")
        return line + newline

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.hang_up()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()

    def _push(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent = b""
        if self._unsent:
            self._loop.add_writer(self._socket, self._push)
        else:
            self._loop.remove_writer(self._socket)
