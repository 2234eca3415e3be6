"""Sends the kept code to another agent, over the channel that authenticates the snapshots."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from elastic_agent.code import Files, Part
from elastic_agent.process.threads import in_thread
from elastic_agent.runtime.snapshots.channel import Channel
from rendezvous.records import Endpoint
from rendezvous.util.net import listen

SILENCE_LIMIT = 5.0


class CodeServer:
    def __init__(self) -> None:
        self.versions: Mapping[int, Files] = {}
        self.secret = ""
        self._listener = listen()
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._task = asyncio.create_task(self._accept())
        self._task.add_done_callback(lambda _: self._listener.close())

    def close(self) -> None:
        self._task.cancel()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                in_thread(partial(_send, connection, self.secret, self.versions))
            except (OSError, RuntimeError):  # Descriptors or threads have run out for the moment.
                await asyncio.sleep(1)


def _send(connection: socket.socket, secret: str, versions: Mapping[int, Files]) -> None:
    with connection, suppress(OSError):
        connection.settimeout(SILENCE_LIMIT)
        if secret:  # There is none before the first round, and an empty one is no secret.
            channel = Channel(connection, _for_code(secret), is_caller=False)
            channel.send({number: to_json(files) for number, files in versions.items()})


def fetch(server: Endpoint, secret: str) -> dict[int, Files]:
    """This blocks, and raises `OSError` unless the server has the job's secret and answers."""
    with socket.create_connection((server.address, server.port), SILENCE_LIMIT) as connection:
        versions = Channel(connection, _for_code(secret), is_caller=True).receive()
    return {int(number): from_json(files) for number, files in versions.items()}


def to_json(files: Files) -> dict[str, Any]:
    def of(part: Part) -> list[object]:
        texts = {name: content.decode("latin-1") for name, content in part.contents.items()}
        return [part.digest, texts, part.watched]

    return {
        "source": of(files.source),
        "configuration": of(files.configuration),
        "read_at": files.read_at,
    }


def from_json(fields: Mapping[str, Any]) -> Files:
    def of(digest: str, texts: Mapping[str, str], watched: Mapping[str, str]) -> Part:
        return Part(digest, {name: text.encode("latin-1") for name, text in texts.items()}, watched)

    return Files(of(*fields["source"]), of(*fields["configuration"]), fields["read_at"])


def _for_code(secret: str) -> str:
    """With a key of its own, this port's answers mean nothing to a holder of snapshots."""
    return f"code {secret}"
