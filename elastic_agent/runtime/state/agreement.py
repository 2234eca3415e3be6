"""Lets the ranks agree through the round's store, at a cost that does not grow with their number.

Collectives cannot serve for this: they would interleave with the script's own, and return garbage
after an abort.
"""

import contextlib
import json
import secrets
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist

NO_LIMIT = timedelta(days=7)  # The store has no value for "no timeout".
# The time to connect is short, because no abort can end the wait for a store that has gone. It
# grows with the job, because the store accepts ranks one at a time, asking DNS for the name of
# each, and a large job overflows its backlog.
CONNECT_WAIT = 5.0
CONNECT_WAIT_PER_RANK = 0.01


class Agreement:
    """One rank's connection to the store. Only one thread at a time may use it."""

    def __init__(
        self, where: tuple[str, int] | dist.Store, name: str, rank: int, size: int
    ) -> None:
        self._where, self.name, self.rank, self.size = where, name, rank, size
        timeout = timedelta(seconds=CONNECT_WAIT + CONNECT_WAIT_PER_RANK * size)
        store = dist.TCPStore(*where, timeout=timeout) if isinstance(where, tuple) else where
        self._store = dist.PrefixStore(f"resilient/{name}", store)
        self.timeout = NO_LIMIT  # for each wait

    @classmethod
    def for_default_group(cls) -> "Agreement":
        if not dist.is_initialized():
            return cls(dist.HashStore(), secrets.token_hex(8), 0, 1)
        # The keys need a prefix of their own, as other launchers use one store for several rounds.
        name = [secrets.token_hex(8)]
        dist.broadcast_object_list(name)
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        where = (store.host, store.port) if isinstance(store, dist.TCPStore) else store
        agreement = cls(where, name[0], dist.get_rank(), dist.get_world_size())
        agreement.timeout = _timeout_of_default_group()
        return agreement

    def clone(self) -> "Agreement":
        """Return another connection, for another thread or after an abort. It has no timeout."""
        return Agreement(self._where, self.name, self.rank, self.size)

    def put(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)

    def get(self, key: str) -> Any:
        self._store.wait([key], self.timeout)
        return json.loads(self._store.get(key))

    def arrive(self, topic: str) -> bool:
        """Return whether this rank was the last."""
        if is_last := self._store.add(f"{topic}/arrived", 1) == self.size:
            self.put(f"{topic}/met", True)
        return is_last

    def wait_for_all(self, topic: str) -> None:
        self._store.wait([f"{topic}/met"], self.timeout)

    def barrier(self, topic: str, following: str | None = None) -> None:
        """Wait for every rank. Delete the keys of the barrier that this one is `following`."""
        if self.arrive(topic) and following:
            self.delete(f"{following}/arrived")
            self.delete(f"{following}/met")
        self.wait_for_all(topic)

    def intersection(self, topic: str, items: Collection[int]) -> set[int]:
        """The items that every rank has named."""
        for item in items:
            self._store.add(f"{topic}/{item}", 1)
        self.barrier(topic)
        return {item for item in items if self._store.add(f"{topic}/{item}", 0) == self.size}


def _timeout_of_default_group() -> timedelta:
    """Return the longest timeout of the default group's backends.

    Our waits need one of their own: no collective is pending during them, so neither torch nor the
    agent would ever time them out.
    """
    world: Any = dist.group.WORLD
    timeouts = []
    for device in world._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):  # It is not torch's own backend.
            timeouts.append(world._get_backend(device).options._timeout)
    return max(timeouts, default=dist.default_pg_timeout)
