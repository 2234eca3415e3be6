"""The key-value store that the protocol needs. `memory` and `etcd` implement it.

In a read, a watch or a deletion, a key that ends in a slash stands for all the keys under it.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

import tenacity

from rendezvous.errors import RecordError, ResilientError
from rendezvous.records.base import Record

P = ParamSpec("P")
R = TypeVar("R", bound=Record)
T = TypeVar("T")

MAX_CHANGES = 128  # etcd's default --max-txn-ops
CALL_TIMEOUT = 3.0  # for one etcd member to answer, unless the gang's `Timing` allows more


class StoreError(ResilientError):
    """The call failed. If it was a write, it may have been applied, or may yet be."""


class RefusedError(StoreError):
    """The store understood the request and said no, as when it is full or wants a password."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code  # a gRPC status code


class ForeignServerError(StoreError):
    """The server has not proved that it is the job's etcd, so it was sent no data or password."""

    def __init__(self, message: str, *, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass  # The server is another job's, which may be about to end.


class OtherKeyError(ForeignServerError):
    """The server is an embedded etcd whose job key differs from this agent's."""


class LeaseLostError(StoreError):
    """A write named a lease that has ended. Nothing was written."""


@dataclass(frozen=True)
class Entry:
    key: str
    value: bytes | None  # None when a watch reports a deletion
    revision: int  # of its last change


@dataclass(frozen=True)
class ReadResult:
    revision: int
    entries: Mapping[str, Entry]

    @classmethod
    def of(cls, *changes: Entry) -> "ReadResult":
        """Wrap the changes that a watch has reported, to decode them like a read."""
        return cls(changes[-1].revision, {entry.key: entry for entry in changes})

    def revision_of(self, key: str) -> int:
        """Return the revision to expect in a write that must fail if `key` has changed since."""
        entry = self.entries.get(key)
        return entry.revision if entry else 0

    def value_of(self, key: str) -> bytes | None:
        entry = self.entries.get(key)
        return entry.value if entry else None

    def under(self, folder: str) -> list[str]:
        return sorted(key for key in self.entries if key.startswith(folder))

    def get(self, key: str, kind: type[R]) -> R | None:
        value = self.value_of(key)
        return None if value is None else kind.decode(key, value)

    def readable(self, key: str, kind: type[R]) -> R | None:
        """As `get`, but a record that cannot be read counts as absent."""
        try:
            return self.get(key, kind)
        except RecordError:
            return None


@dataclass(frozen=True)
class Put:
    key: str
    value: bytes
    lease: int = 0


@dataclass(frozen=True)
class Delete:
    key: str


Change = Put | Delete
Expectations = Mapping[str, int | bytes]  # a key's revision (0: it is absent), or its value


class Store(Protocol):
    """Every call ends in bounded time, or raises `StoreError`. Use it from one event loop."""

    async def read(self, *keys: str, limit: int = 0) -> ReadResult:
        """Read all of `keys` at one revision, and at most `limit` entries of each if given."""

    async def write(self, changes: Sequence[Change], expect: Expectations) -> int | None:
        """Apply all `changes` at once if every key of `expect` is as expected.

        Returns the store's revision, or None if an expectation failed. Read again after None,
        because an earlier attempt of this same write may be what changed the key.
        """

    async def keys_after(self, folder: str, key: str, limit: int) -> list[str]:
        """List the first keys in `folder` that sort after `key` and after every key under it."""

    def watch(self, *keys: str, after: int) -> AsyncGenerator[list[Entry], None]:
        """Yield the changes since revision `after`. Those of different `keys` may be out of order.

        Raises `StoreError` if it is cut off or changes were compacted away: read and watch again.
        """

    async def grant(self, seconds: int) -> int:
        """Return a new lease. Keys that are put with it are deleted when it ends."""

    async def renew(self, lease: int) -> bool:
        """Restart the lease's countdown. Return False if the lease has already ended."""

    async def revoke(self, lease: int) -> None: ...

    def close(self) -> None: ...


async def write_in_batches(store: Store, changes: Sequence[Change], expect: Expectations) -> None:
    """Write any number of changes, not atomically. `expect` guards each batch."""
    for start in range(0, len(changes), MAX_CHANGES):
        await store.write(changes[start : start + MAX_CHANGES], expect)


def retry_until_answered(
    work: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate work that is safe to repeat, so that it is retried on any `StoreError`."""

    @functools.wraps(work)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        # The first attempt skips tenacity, whose set-up costs half as much as a call to etcd.
        with suppress(StoreError):
            return await work(*args, **kwargs)
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(StoreError),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=1),
        )
        return await attempts(work, *args, **kwargs)

    return run


@retry_until_answered
async def read_until(
    store: Store, *keys: str, wanted: Callable[[ReadResult], object]
) -> ReadResult:
    """Read `keys` each time that they change, until they are as `wanted`."""
    while not wanted(found := await store.read(*keys)):
        async with aclosing(store.watch(*keys, after=found.revision)) as changes:
            await anext(changes)
    return found
