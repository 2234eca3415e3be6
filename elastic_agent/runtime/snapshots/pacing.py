"""Sends bulk data without filling the network's queues, which etcd's leases may share.

TCP fills the queue at the slowest link until packets are dropped. So a sender here keeps no more
bytes in flight than were delivered in the last `_TARGET_DELAY`. By Little's law a byte then waits
for about that long, whatever the link's speed. That holds for any number of senders on any nodes,
so they need no coordination. On a fast link the limit is larger than the socket's own buffer.
"""

import contextlib
import fcntl
import select
import socket
import struct
import termios
import time
from collections import deque

_TARGET_DELAY = 0.01
# Each sender may have this many more segments in flight. Fewer would wait for delayed
# acknowledgements, and none would let the fastest sender keep all of the link.
_EXTRA_SEGMENTS = 8
_LARGEST_WINDOW = 64 << 20
# A path's own round trip is allowed for, up to this. A longer one is probably another's queue.
_LONGEST_PATH = 0.1
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0002, 0.1
_TCP_INFO_MIN_RTT = struct.Struct("148xI")  # in microseconds


def path_delay(connection: socket.socket) -> float:
    """Return the shortest round trip so far. Call this before the connection has built a queue."""
    with contextlib.suppress(OSError, struct.error):  # Some sandboxes do not tell.
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_MIN_RTT.size)
        return min(int(_TCP_INFO_MIN_RTT.unpack(info)[0]) / 1e6, _LONGEST_PATH)
    return 0.0


class PacedSender:
    """Sends one transfer. It starts slowly, as the link may have become busy since the last."""

    def __init__(self, connection: socket.socket, path_delay: float) -> None:
        self._socket, self._period = connection, path_delay + _TARGET_DELAY
        segment = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        self._least = self._window = self._room = _EXTRA_SEGMENTS * max(segment, 1024)
        self._sent = 0
        self._deliveries = deque([(time.monotonic(), 0)])  # times, and the bytes delivered by then

    def send(self, data: memoryview) -> None:
        """Like `sendall`, but the socket's timeout counts from the last progress."""
        while data:
            if self._room <= 0:
                self._wait_for_room()
            count = self._socket.send(data[: self._room])
            data, self._sent, self._room = data[count:], self._sent + count, self._room - count

    def _wait_for_room(self) -> None:
        began, timeout = time.monotonic(), self._socket.gettimeout()
        if (in_flight := self._in_flight()) == 0:
            # The link has outrun this thread, so the delivery rate says nothing about the link.
            self._note_delivery(in_flight)
            self._window = self._room = min(2 * self._window, _LARGEST_WINDOW)
            return
        while True:
            self._window = self._least + int(self._note_delivery(in_flight) * self._period)
            self._room = self._window - in_flight
            if self._room >= self._least // 2:
                return
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                raise TimeoutError
            time.sleep(min(_SHORTEST_SLEEP + waited / 2, _LONGEST_SLEEP))
            self._raise_if_closed()
            in_flight, before = self._in_flight(), in_flight
            if in_flight < before:
                began = time.monotonic()

    def _note_delivery(self, in_flight: int) -> float:
        """Return the bytes delivered per second, over the last period or a little more."""
        now, delivered, deliveries = time.monotonic(), self._sent - in_flight, self._deliveries
        deliveries.append((now, delivered))
        while deliveries[1][0] <= now - self._period:
            deliveries.popleft()
        then, delivered_then = deliveries[0]
        return max(0, delivered - delivered_then) / max(now - then, self._period)

    def _in_flight(self) -> int:
        """Return the bytes that the other end has not acknowledged."""
        with contextlib.suppress(OSError):  # Some sandboxes do not tell, and so get no pacing.
            return int(struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))[0])
        return 0

    def _raise_if_closed(self) -> None:
        """The bytes of a connection that was reset count as in flight forever."""
        poll = select.poll()
        poll.register(self._socket, 0)  # Errors and hang-ups are always reported.
        if poll.poll(0):
            raise ConnectionError("the connection was closed")
