"""Collective operations on the round's store, at a cost per rank that is constant.

torch's own collectives cannot serve here: they would interleave with the script's, and they return
garbage after an abort.
"""

import contextlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from elastic_agent.runtime.errors import Cancelled

NO_LIMIT = timedelta(days=7)  # The store has no value for "no timeout".
# The connect timeout is short, because an abort cannot end the wait for a store that is gone. It
# grows with the job, because the store accepts ranks one at a time, with a DNS lookup for each, and
# a large job overflows its backlog.
CONNECT_WAIT = 5.0
CONNECT_WAIT_PER_RANK = 0.01
# torch's store closes the connection for a value of more than 8 MiB.
_PIECE = 4 << 20


class StoreCollectives:
    """One rank's connection to the store, for one thread at a time. Any thread may `cancel`.

    Each operation has a `topic`. All ranks must use the same topics in the same order, each once.
    """

    def __init__(
        self, where: tuple[str, int] | dist.Store | None, name: str, rank: int, size: int
    ) -> None:
        """A rank that is alone needs no store."""
        where = dist.HashStore() if where is None else where
        self.where, self.name, self.rank, self.size = where, name, rank, size
        timeout = timedelta(seconds=CONNECT_WAIT + CONNECT_WAIT_PER_RANK * size)
        store = dist.TCPStore(*where, timeout=timeout) if isinstance(where, tuple) else where
        self._store = dist.PrefixStore(f"resilient/{name}", store)
        self.timeout = NO_LIMIT  # for each wait
        self.cancels_at_timeout = False  # If true, a timeout cancels the wait on every rank.
        # Without torchrun rank 0 serves the store, which must outlast its process group.
        self._default_store: dist.Store | None = None
        self._last_topic: str | None = None
        self._awaited: str | None = None
        self._is_cancelled = False

    @classmethod
    def for_default_group(cls) -> "StoreCollectives":
        if not dist.is_initialized():
            return cls(None, secrets.token_hex(8), 0, 1)
        # The keys need a prefix of their own, as other launchers use one store for several rounds.
        name = [secrets.token_hex(8)]
        dist.broadcast_object_list(name)
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        where = (store.host, store.port) if isinstance(store, dist.TCPStore) else store
        collectives = cls(where, name[0], dist.get_rank(), dist.get_world_size())
        collectives.timeout = _timeout_of_default_group()
        collectives._default_store = store
        return collectives

    def clone(self) -> "StoreCollectives":
        """Return another connection, for another thread. It has no timeout."""
        return StoreCollectives(self.where, self.name, self.rank, self.size)

    def put(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def put_long(self, key: str, value: object) -> None:
        """`put` for a value that may be too large for one key. Use `get_long` and `delete_long`."""
        text = json.dumps(value)
        starts = range(0, len(text), _PIECE)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", text[start : start + _PIECE])
        self.put(key, len(starts))

    def get_long(self, key: str) -> Any:
        return json.loads(b"".join(self._store.get(f"{key}/{n}") for n in range(self.get(key))))

    def delete_long(self, key: str) -> None:
        for number in range(self.get(key)):
            self.delete(f"{key}/{number}")
        self.delete(key)

    def put_if_new(self, key: str, value: object) -> Any:
        """Set the key unless it is set already, and return the value that it then has."""
        return json.loads(self._store.compare_set(key, "", json.dumps(value)))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def get(self, key: str) -> Any:
        """Wait for a value."""
        self._awaited = key  # Set before the flag is read. `cancel` uses the opposite order.
        try:
            if self._is_cancelled:
                self.put_if_new(key, None)
            self._store.wait([key], self.timeout)
        except dist.DistStoreError:
            if not self.cancels_at_timeout:
                raise
            self.put_if_new(key, None)
        finally:
            self._awaited = None
        if (value := json.loads(self._store.get(key))) is None:
            raise Cancelled
        return value

    def cancel(self) -> None:
        """Cancel the present wait and all later ones, on every rank. Any thread may call this.

        A wait that has already succeeded is not undone, so all ranks see the same outcome.
        """
        self._is_cancelled = True
        if key := self._awaited:
            with contextlib.suppress(dist.DistError):  # If so, the wait has failed too.
                self.clone().put_if_new(key, None)

    def maximum(self, topic: str, numbers: Sequence[int]) -> list[int]:
        """Wait for every rank, and return the element-wise maximum of their `numbers`."""
        key, stored = f"{topic}/highest", ""
        highest = list(numbers)
        while numbers and stored != json.dumps(highest):
            stored = self._store.compare_set(key, stored, json.dumps(highest)).decode()
            highest = list(map(max, highest, json.loads(stored)))
        last_topic, self._last_topic = self._last_topic, topic
        if self._store.add(f"{topic}/arrived", 1) == self.size:
            self.put_if_new(f"{topic}/met", self.get(key) if numbers else [])
            # Every rank has arrived, so the previous topic's keys can be deleted.
            for name in ("highest", "arrived", "met") if last_topic else ():
                self.delete(f"{last_topic}/{name}")
        return list(self.get(f"{topic}/met"))

    def barrier(self, topic: str) -> None:
        self.maximum(topic, [])

    def counts(self, topic: str, items: Mapping[str, bool]) -> dict[str, int]:
        """Wait for every rank, and return how many of them say that each item is true."""
        for item in filter(items.get, items):
            self._store.add(f"{topic}/count/{item}", 1)
        self.barrier(topic)
        return {item: self._store.add(f"{topic}/count/{item}", 0) for item in items}

    def intersection(self, topic: str, items: Iterable[str]) -> set[str]:
        """Wait for every rank, and return the items that all of them have given."""
        counts = self.counts(topic, dict.fromkeys(items, True))
        return {item for item, count in counts.items() if count == self.size}


def _timeout_of_default_group() -> timedelta:
    """Return the longest timeout of the default group's backends.

    A wait on the store needs its own timeout: no collective is pending during it, so neither torch
    nor the agent would ever time it out.
    """
    world: Any = dist.group.WORLD
    timeouts = []
    for device in world._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):  # It is not torch's own backend.
            timeouts.append(world._get_backend(device).options._timeout)
    return max(timeouts, default=dist.default_pg_timeout)
