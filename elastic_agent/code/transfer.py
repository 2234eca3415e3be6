"""Sends the kept code to another agent, over the same authenticated channel as snapshots."""

import asyncio
import socket
from collections.abc import Mapping
from typing import Any

from elastic_agent.code import Files, FileSet
from elastic_agent.runtime.snapshots.channel import AsyncChannel, Channel
from rendezvous.agent_port import GREETING_WAIT
from rendezvous.job_key import JobKey
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import timeout

SERVICE = "code"
SILENCE_LIMIT = 5.0


class CodeServer:
    def __init__(self, key: JobKey) -> None:
        self._key = key
        self.versions: Mapping[int, Files] = {}
        self.run = ""

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        versions = self.versions
        async with timeout(GREETING_WAIT):
            channel = await AsyncChannel.accept(reader, writer, self._key.derive("code", self.run))
        await channel.send({number: to_json(files) for number, files in versions.items()})


def fetch(server: Endpoint, key: JobKey, run: str) -> dict[int, Files]:
    """Fetch another agent's versions. This blocks. A wrong key or run is an `OSError` too."""
    with socket.create_connection((server.address, server.port), SILENCE_LIMIT) as connection:
        versions = Channel.calling(connection, SERVICE, key.derive("code", run)).receive()
    return {int(number): from_json(files) for number, files in versions.items()}


def to_json(files: Files) -> dict[str, Any]:
    def of(part: FileSet) -> list[object]:
        texts = {name: content.decode("latin-1") for name, content in part.contents.items()}
        return [part.digest, texts, part.watched]

    source, configuration = of(files.source), of(files.configuration)
    return {"source": source, "configuration": configuration, "read_at": files.read_at}


def from_json(fields: Mapping[str, Any]) -> Files:
    def of(digest: str, texts: Mapping[str, str], watched: Mapping[str, str]) -> FileSet:
        return FileSet(
            digest, {name: text.encode("latin-1") for name, text in texts.items()}, watched
        )

    return Files(of(*fields["source"]), of(*fields["configuration"]), fields["read_at"])
