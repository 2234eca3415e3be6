"""How the ranks agree, through the round's store. Each rank's cost does not depend on their number.

Not through collectives: these run beside the script's own, and must not return garbage.
"""

import contextlib
import json
import secrets
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist

NO_LIMIT = timedelta(days=7)  # The store wants a number.
# Short, as no abort can end a wait for a store that has gone. But one that is there accepts ranks
# one at a time, asking DNS for the name of each, and a large job overflows its backlog.
CONNECT_WAIT = 5.0
CONNECT_WAIT_PER_RANK = 0.01


class Agreement:
    """Each has its own connection, which one thread at a time may use."""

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
        name = [secrets.token_hex(8)]  # Other launchers use one store for several rounds.
        dist.broadcast_object_list(name)
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        where = (store.host, store.port) if isinstance(store, dist.TCPStore) else store
        agreement = cls(where, name[0], dist.get_rank(), dist.get_world_size())
        agreement.timeout = _timeout_of_default_group()
        return agreement

    def clone(self) -> "Agreement":
        """For another thread, or for after an abort. Its waits have no limit."""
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
        """Wait for every rank. All have then left the meeting that it is `following`."""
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
    """The longest of its backends'. No collective is pending while ranks wait for each other here.

    So neither torch nor the agent would ever time such a wait out.
    """
    world: Any = dist.group.WORLD
    timeouts = []
    for device in world._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):  # It is not torch's own backend.
            timeouts.append(world._get_backend(device).options._timeout)
    return max(timeouts, default=dist.default_pg_timeout)
