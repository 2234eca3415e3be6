"""A store in this process, for a job of one node."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence

from rendezvous.store import (
    MAX_CHANGES,
    Change,
    Delete,
    Entry,
    Expectations,
    LeaseLostError,
    Put,
    ReadResult,
    StoreError,
)
from rendezvous.util.aio import Condition


def _covers(wanted: str, key: str) -> bool:
    return key.startswith(wanted) if wanted.endswith("/") else key == wanted


class MemoryStore:
    def __init__(self, *, leases_expire: bool = True, history: int = 256) -> None:
        """A lone agent turns `leases_expire` off, or each suspension would count as its loss."""
        self._leases_expire = leases_expire
        self._revision = 1
        self._entries: dict[str, Entry] = {}
        self._history: deque[list[Entry]] = deque(maxlen=history)  # one item per revision
        self._changed = Condition()
        self._lease_ids = itertools.count(1)
        self._lease_seconds: dict[int, int] = {}
        self._expiries: dict[int, asyncio.TimerHandle] = {}
        self._lease_of: dict[str, int] = {}

    async def read(self, *keys: str, limit: int = 0) -> ReadResult:
        found = (key for wanted in keys for key in self._matching(wanted)[: limit or None])
        return ReadResult(self._revision, {key: self._entries[key] for key in found})

    async def write(self, changes: Sequence[Change], expect: Expectations) -> int | None:
        if len(changes) > MAX_CHANGES:
            raise StoreError("too many operations in one transaction")
        present = ReadResult(self._revision, self._entries)
        for key, expected in expect.items():
            if expected not in (present.revision_of(key), present.value_of(key)):
                return None
        leases = {change.lease for change in changes if isinstance(change, Put) and change.lease}
        if not leases <= self._lease_seconds.keys():
            raise LeaseLostError("the lease has ended")
        self._apply(changes)
        return self._revision

    async def keys_after(self, folder: str, key: str, limit: int) -> list[str]:
        return [k for k in self._matching(folder) if k > key and not _covers(key, k)][:limit]

    async def watch(self, *keys: str, after: int) -> AsyncGenerator[list[Entry], None]:
        for revision in itertools.count(after + 1):
            batch = await self._changes_at(revision)
            if wanted := [entry for entry in batch if any(_covers(k, entry.key) for k in keys)]:
                yield wanted

    async def grant(self, seconds: int) -> int:
        lease = next(self._lease_ids)
        self._lease_seconds[lease] = seconds
        await self.renew(lease)
        return lease

    async def renew(self, lease: int) -> bool:
        if lease not in self._lease_seconds:
            return False
        if self._leases_expire:
            self._cancel_expiry(lease)
            loop = asyncio.get_running_loop()
            self._expiries[lease] = loop.call_later(self._lease_seconds[lease], self._end, lease)
        return True

    async def revoke(self, lease: int) -> None:
        self._end(lease)

    def close(self) -> None:
        pass

    async def _changes_at(self, revision: int) -> list[Entry]:
        await self._changed.until(lambda: self._revision >= revision)
        age = self._revision - revision
        if age >= len(self._history):
            raise StoreError(f"revision {revision} has been compacted")
        return self._history[-1 - age]

    def _matching(self, wanted: str) -> list[str]:
        if not wanted.endswith("/"):
            return [wanted] if wanted in self._entries else []
        return sorted(key for key in self._entries if key.startswith(wanted))

    def _cancel_expiry(self, lease: int) -> None:
        if expiry := self._expiries.pop(lease, None):
            expiry.cancel()

    def _end(self, lease: int) -> None:
        self._cancel_expiry(lease)
        if self._lease_seconds.pop(lease, None) is not None:
            self._apply([Delete(key) for key, held in self._lease_of.items() if held == lease])

    def _apply(self, changes: Iterable[Change]) -> None:
        revision = self._revision + 1
        batch = []
        for change in changes:
            if isinstance(change, Put):
                self._entries[change.key] = Entry(change.key, change.value, revision)
                self._lease_of[change.key] = change.lease
                batch.append(self._entries[change.key])
                continue
            for key in self._matching(change.key):
                del self._entries[key], self._lease_of[key]
                batch.append(Entry(key, None, revision))
        if batch:
            self._revision = revision
            self._history.append(batch)
            self._changed.notify()
