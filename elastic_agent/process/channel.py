"""The agent's end of a connection to a local process. `runtime.local_channel` has the format."""

import asyncio
import socket
from contextlib import suppress

from elastic_agent.runtime.local_channel import READ_SIZE, LineBuffer, encode


class Channel:
    """Everything that the other process has sent can still be read after a write to it has failed.

    asyncio's streams discard unread data when a write fails, so a message sent just as the process
    exits would cost us its last reports.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._unsent = b""
        self._lines = LineBuffer()

    def write(self, data: bytes) -> None:
        if self._socket.fileno() >= 0:
            self._unsent += data
            self._push()

    def send(self, message: object) -> None:
        self.write(encode(message))

    async def readline(self) -> bytes:
        """Return b"" after the last whole line. Raise `ValueError` if a line is too long."""
        with suppress(ConnectionError):
            while not (line := self._lines.pop()):
                if not (data := await self._loop.sock_recv(self._socket, READ_SIZE)):
                    break
                self._lines.unread += data
        return line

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
