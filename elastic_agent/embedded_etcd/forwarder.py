"""Forwards TCP connections, so that any agent's address leads to the job's etcd."""

import asyncio
import contextlib
import socket

from rendezvous.records.base import Endpoint
from rendezvous.util.aio import forever, race


async def forward(listener: socket.socket, target: Endpoint) -> None:
    """Forward connections to `target` until cancelled, and then abort those that are open."""
    writers: set[asyncio.StreamWriter] = set()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            from_target, to_target = await asyncio.open_connection(target.address, target.port)
            with contextlib.closing(to_target):
                await race(_copy(reader, to_target), _copy(from_target, writer))
        writers.discard(writer)

    with contextlib.closing(await asyncio.start_server(serve, sock=listener)):
        try:
            await forever()
        finally:
            for writer in writers:
                writer.transport.abort()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
