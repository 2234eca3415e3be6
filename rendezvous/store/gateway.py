"""JSON over HTTP to the gateway that every etcd member serves, with failover between members."""

import asyncio
import contextlib
import json
import os
import socket
import ssl
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import h11
import tenacity

from rendezvous.aio import timeout
from rendezvous.net import join_host_port, keep_alive
from rendezvous.store import StoreError

Json = dict[str, Any]

CALL_TIMEOUT = 3.0
IDLE_CONNECTIONS = 2

# gRPC status codes that say something about the request, so that no other member would do better.
NOT_FOUND = 5
_FINAL_CODES = {3, NOT_FOUND, 6, 7, 8, 9, 11, 16}


class RefusedError(StoreError):
    """etcd understood the request and said no."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class _MemberError(StoreError):
    """This member did not give an answer. Another might."""


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, host: str):
        self._reader, self._writer, self._host = reader, writer, host
        self._http = h11.Connection(h11.CLIENT)

    @property
    def reusable(self) -> bool:
        open_ = not self._reader.at_eof() and not self._writer.is_closing()
        return open_ and self._http.our_state is self._http.their_state is h11.DONE

    def close(self) -> None:
        self._writer.transport.abort()

    def send(self, path: str, body: bytes) -> None:
        if self._http.our_state is h11.DONE:
            self._http.start_next_cycle()
        headers = [
            ("Host", self._host),
            ("Content-Length", str(len(body))),
            # A member that is cut off from its cluster then fails the call, and does not sit on it.
            ("Grpc-Metadata-hasleader", "true"),
        ]
        head = self._http.send(h11.Request(method="POST", target=f"/v3/{path}", headers=headers))
        self._writer.write(head + self._http.send(h11.Data(body)))
        self._http.send(h11.EndOfMessage())

    async def receive(self) -> bytes:
        """Return the next piece of the response's body, or nothing at its end."""
        while True:
            event = self._http.next_event()
            if event is h11.NEED_DATA:
                data = await self._reader.read(1 << 18)
                if not data:
                    raise ConnectionError("the connection was closed")
                self._http.receive_data(data)
            elif isinstance(event, h11.Data) and event.data:
                return bytes(event.data)
            elif isinstance(event, h11.EndOfMessage):
                return b""


def _unwrap(raw: bytes) -> Json:
    """Return the answer in `raw`, or raise the error in it."""
    try:
        message = json.loads(raw)
        error = message.get("error") or ("code" in message and message)
        answer: Json = message.get("result", message)
    except (ValueError, AttributeError):
        raise ValueError(f"the answer is not from etcd's v3 gateway: {raw[:60]!r}") from None
    if not error:
        if "header" not in answer:
            raise ValueError(f"the answer is not from etcd's v3 gateway: {raw[:60]!r}")
        return answer
    details = error if isinstance(error, dict) else message
    text, code = details.get("message", error), details.get("grpc_code", details.get("code"))
    if code in _FINAL_CODES:
        raise RefusedError(f"etcd refused a request: {text}", code)
    raise ValueError(text)


def _explain(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return f"no answer in {CALL_TIMEOUT:g} s"
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno).lower()
    return str(error)


class Gateway:
    def __init__(self, endpoints: Sequence[tuple[str, int]], tls: ssl.SSLContext | None) -> None:
        self._endpoints = endpoints
        self._tls = tls
        self._turn = 0  # counts failovers, and so picks the member
        self._idle: list[_Connection] = []
        self._streams: set[_Connection] = set()

    async def call(self, path: str, request: Json) -> Json:
        """Send one request, to each member in turn until one answers."""
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_MemberError),
            stop=tenacity.stop_after_attempt(len(self._endpoints)),
            reraise=True,
        )
        return await attempts(self._call, path, json.dumps(request).encode())

    async def stream(self, path: str, requests: Sequence[Json]) -> AsyncGenerator[Json, None]:
        """Send `requests` on one stream, and yield its messages until it fails."""
        turn = self._turn
        with self._failing_over(turn):
            async with timeout(CALL_TIMEOUT):
                connection = await self._connect(turn)
            self._streams.add(connection)
            try:
                connection.send(path, "".join(map(json.dumps, requests)).encode())
                rest = bytearray()
                while turn == self._turn and (piece := await connection.receive()):
                    rest += piece
                    if b"\n" in piece:
                        *lines, rest = rest.split(b"\n")
                        for line in lines:
                            yield _unwrap(bytes(line))
                if rest:
                    _unwrap(bytes(rest))
                raise ConnectionError("the stream ended")
            finally:
                self._streams.discard(connection)
                connection.close()

    def close(self) -> None:
        for connection in (*self._idle, *self._streams):
            connection.close()
        self._idle.clear()

    async def _call(self, path: str, body: bytes) -> Json:
        turn = self._turn
        with self._failing_over(turn):
            async with timeout(CALL_TIMEOUT):
                connection = self._reuse() or await self._connect(turn)
                try:
                    connection.send(path, body)
                    pieces = []
                    while piece := await connection.receive():
                        pieces.append(piece)
                finally:
                    self._release(connection, turn)
            return _unwrap(b"".join(pieces))

    def _reuse(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable:
                return connection
            connection.close()
        return None

    def _release(self, connection: _Connection, turn: int) -> None:
        if connection.reusable and turn == self._turn and len(self._idle) < IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    def _endpoint(self, turn: int) -> tuple[str, int]:
        return self._endpoints[turn % len(self._endpoints)]

    async def _connect(self, turn: int) -> _Connection:
        host, port = self._endpoint(turn)
        reader, writer = await asyncio.open_connection(host, port, ssl=self._tls)
        keep_alive(writer)
        return _Connection(reader, writer, join_host_port(host, port))

    @contextlib.contextmanager
    def _failing_over(self, turn: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, asyncio.TimeoutError, h11.ProtocolError) as error:
            if turn == self._turn:
                self._turn += 1
                self.close()  # A watch on a frozen member would stay silent for ever.
            where = join_host_port(*self._endpoint(turn))
            raise _MemberError(f"cannot reach etcd at {where}: {_explain(error)}") from error
