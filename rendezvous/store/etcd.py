"""The store on etcd's v3 API."""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from rendezvous.store import (
    Change,
    Entry,
    Expectations,
    LeaseLostError,
    Put,
    ReadResult,
    RefusedError,
    StoreError,
)
from rendezvous.store.transport import NOT_FOUND, Json, Transport
from rendezvous.util.aio import timeout


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _span(key: str) -> Json:
    span = {"key": _text(key.encode())}
    if key.endswith("/"):
        span["range_end"] = _text(key[:-1].encode() + b"0")  # "0" is the byte after "/".
    return span


def _entry(pair: Json, *, deleted: bool = False) -> Entry:
    key = b64decode(pair["key"]).decode(errors="backslashreplace")
    value = None if deleted else b64decode(pair.get("value", ""))
    return Entry(key, value, int(pair["mod_revision"]))


def _comparison(key: str, expected: int | bytes) -> Json:
    if isinstance(expected, bytes):
        return _span(key) | {"target": "VALUE", "value": _text(expected)}
    return _span(key) | {"target": "MOD", "mod_revision": str(expected)}


def _operation(change: Change) -> Json:
    if isinstance(change, Put):
        fields = {"value": _text(change.value), "lease": str(change.lease)}
        return {"request_put": _span(change.key) | fields}
    return {"request_delete_range": _span(change.key)}


class EtcdStore:
    def __init__(self, transport: Transport) -> None:
        self._etcd = transport

    async def read(self, *keys: str, limit: int = 0) -> ReadResult:
        ranges = [{"request_range": _span(key) | {"limit": limit}} for key in keys]
        answer = await self._etcd.call("kv/txn", {"success": ranges})
        entries = (
            _entry(pair)
            for response in answer.get("responses", ())
            for pair in response["response_range"].get("kvs", ())
        )
        return ReadResult(int(answer["header"]["revision"]), {e.key: e for e in entries})

    async def write(self, changes: Sequence[Change], expect: Expectations) -> int | None:
        request = {
            "compare": [_comparison(key, expected) for key, expected in expect.items()],
            "success": [_operation(change) for change in changes],
        }
        try:
            answer = await self._etcd.call("kv/txn", request)
        except RefusedError as error:
            if error.code == NOT_FOUND:
                raise LeaseLostError("the lease has ended") from error
            raise
        return int(answer["header"]["revision"]) if answer.get("succeeded") else None

    async def keys_after(self, folder: str, key: str, limit: int) -> list[str]:
        start = _span(key).get("range_end") or _text(key.encode() + b"\0")
        request = _span(folder) | {"key": start, "limit": limit, "keys_only": True}
        pairs = (await self._etcd.call("kv/range", request)).get("kvs", ())
        return [_entry(pair).key for pair in pairs]

    async def watch(self, *keys: str, after: int) -> AsyncGenerator[list[Entry], None]:
        start = {"start_revision": str(after + 1)}
        requests = [{"create_request": _span(key) | start} for key in keys]
        unconfirmed = len(requests)
        async with aclosing(self._etcd.stream("watch", requests)) as messages:
            while True:
                # The gateway of etcd 3.5 and 3.6 sometimes drops one of a stream's requests.
                try:
                    async with timeout(self._etcd.call_timeout if unconfirmed else None):
                        message = await anext(messages)
                except asyncio.TimeoutError:
                    raise StoreError("etcd has not confirmed a watch") from None
                unconfirmed -= bool(message.get("created"))
                if message.get("canceled"):
                    why = message.get("cancel_reason", f"revision {after} has been compacted")
                    raise StoreError(f"etcd ended a watch: {why}")
                if events := message.get("events"):
                    yield [_entry(e["kv"], deleted=e.get("type") == "DELETE") for e in events]

    async def grant(self, seconds: int) -> int:
        return int((await self._etcd.call("lease/grant", {"TTL": seconds}))["ID"])

    async def renew(self, lease: int) -> bool:
        answer = await self._etcd.call("lease/keepalive", {"ID": str(lease)})
        return int(answer.get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        try:
            await self._etcd.call("lease/revoke", {"ID": str(lease)})
        except RefusedError as error:
            if error.code != NOT_FOUND:
                raise

    def close(self) -> None:
        self._etcd.close()
