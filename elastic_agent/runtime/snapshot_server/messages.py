"""JSON between the server, its agent and its workers: one value to a packet, on Unix sockets."""

import json
import socket
from collections.abc import Sequence
from typing import Any

LONGEST = 1 << 17


def send(connection: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], fds)


def receive(connection: socket.socket) -> Any:
    """Return None once the other end has hung up."""
    return json.loads(connection.recv(LONGEST) or b"null")
