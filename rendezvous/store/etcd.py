"""The store on etcd's v3 API."""

from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from rendezvous.store import Change, Entry, LeaseLostError, Put, Snapshot, StoreError
from rendezvous.store.gateway import NOT_FOUND, Gateway, Json, RefusedError


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _span(key: str) -> Json:
    span = {"key": _text(key.encode())}
    if key.endswith("/"):
        span["range_end"] = _text(key[:-1].encode() + b"0")  # "0" follows "/"
    return span


def _entry(pair: Json, *, deleted: bool = False) -> Entry:
    key = b64decode(pair["key"]).decode(errors="backslashreplace")
    value = None if deleted else b64decode(pair.get("value", ""))
    return Entry(key, value, int(pair["mod_revision"]))


def _operation(change: Change) -> Json:
    if isinstance(change, Put):
        fields = {"value": _text(change.value), "lease": str(change.lease)}
        return {"request_put": _span(change.key) | fields}
    return {"request_delete_range": _span(change.key)}


class EtcdStore:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def read(self, *keys: str, limit: int = 0) -> Snapshot:
        ranges = [{"request_range": _span(key) | {"limit": limit}} for key in keys]
        answer = await self._gateway.call("kv/txn", {"success": ranges})
        entries = (
            _entry(pair)
            for response in answer.get("responses", ())
            for pair in response["response_range"].get("kvs", ())
        )
        return Snapshot(int(answer["header"]["revision"]), {entry.key: entry for entry in entries})

    async def write(self, changes: Sequence[Change], expect: Mapping[str, int]) -> int | None:
        request = {
            "compare": [
                _span(key) | {"target": "MOD", "mod_revision": str(revision)}
                for key, revision in expect.items()
            ],
            "success": [_operation(change) for change in changes],
        }
        try:
            answer = await self._gateway.call("kv/txn", request)
        except RefusedError as error:
            if error.code == NOT_FOUND:
                raise LeaseLostError("the lease has ended") from error
            raise
        return int(answer["header"]["revision"]) if answer.get("succeeded") else None

    async def watch(self, *keys: str, after: int) -> AsyncGenerator[list[Entry], None]:
        start = {"start_revision": str(after + 1)}
        requests = [{"create_request": _span(key) | start} for key in keys]
        async with aclosing(self._gateway.stream("watch", requests)) as messages:
            async for message in messages:
                if message.get("canceled"):
                    why = message.get("cancel_reason", f"revision {after} has been compacted")
                    raise StoreError(f"etcd ended a watch: {why}")
                if events := message.get("events"):
                    yield [_entry(e["kv"], deleted=e.get("type") == "DELETE") for e in events]

    async def grant(self, seconds: int) -> int:
        return int((await self._gateway.call("lease/grant", {"TTL": seconds}))["ID"])

    async def renew(self, lease: int) -> bool:
        answer = await self._gateway.call("lease/keepalive", {"ID": str(lease)})
        return int(answer.get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        try:
            await self._gateway.call("lease/revoke", {"ID": str(lease)})
        except RefusedError as error:
            if error.code != NOT_FOUND:
                raise

    def close(self) -> None:
        self._gateway.close()
