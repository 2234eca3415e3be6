"""A store that can lose its data, and each agent's unreliable link to it."""

import asyncio
import contextlib
from contextlib import aclosing

from rendezvous.store import StoreError
from rendezvous.store.memory import MemoryStore
from rendezvous.util.aio import Condition, race


class Etcd(MemoryStore):
    def __init__(self, *observers):
        super().__init__()
        self.observers = list(observers)  # called with all entries after each change
        self.is_down = False
        self.restarts = 0
        self.disturbed = Condition()

    def _apply(self, changes):
        super()._apply(changes)
        for observe in self.observers:
            observe(self._entries)

    def set_down(self, is_down):
        self.is_down = is_down
        self.disturbed.notify()

    def snapshot(self):
        return self._revision, dict(self._entries), dict(self._lease_of), dict(self._lease_seconds)

    async def go_back_to(self, snapshot):
        for lease in list(self._expiries):
            self._cancel_expiry(lease)
        self._revision, *tables = snapshot or (1, {}, {}, {})
        self._entries, self._lease_of, self._lease_seconds = map(dict, tables)
        self._history.clear()
        for lease in self._lease_seconds:
            await self.renew(lease)
        self.restarts += 1
        self.disturbed.notify()


class Link:
    """Delays calls. With `trouble`, it fails some, and may yet apply such a write, even twice."""

    def __init__(self, etcd, random, trouble):
        self._etcd, self._random, self._trouble = etcd, random, trouble
        self._late = set()
        self.is_cut = False

    def set_cut(self, is_cut):
        self.is_cut = is_cut
        self._etcd.disturbed.notify()

    @property
    def _is_broken(self):
        return self.is_cut or self._etcd.is_down

    async def _call(self, method, *args, **options):
        await asyncio.sleep(self._random.expovariate(200))
        if self._is_broken:
            await asyncio.sleep(1)
            raise StoreError("no answer")
        answer = await method(*args, **options)
        await asyncio.sleep(self._random.expovariate(200))
        if self._random.random() < self._trouble:
            raise StoreError("the answer was lost")
        return answer

    async def write(self, changes, expect):
        if self._is_broken or self._random.random() >= self._trouble:
            return await self._call(self._etcd.write, changes, expect)
        for _ in range(self._random.choice([1, 2])):
            self._late.add(task := asyncio.create_task(self._write_late(changes, expect)))
            task.add_done_callback(self._late.discard)
        raise StoreError("no answer yet")

    async def _write_late(self, changes, expect):
        restarts = self._etcd.restarts
        await asyncio.sleep(self._random.uniform(0, 4))
        if restarts == self._etcd.restarts:
            with contextlib.suppress(StoreError):
                await self._etcd.write(changes, expect)

    async def read(self, *keys, limit=0):
        return await self._call(self._etcd.read, *keys, limit=limit)

    async def grant(self, seconds):
        return await self._call(self._etcd.grant, seconds)

    async def renew(self, lease):
        return await self._call(self._etcd.renew, lease)

    async def revoke(self, lease):
        return await self._call(self._etcd.revoke, lease)

    async def watch(self, *keys, after):
        restarts = self._etcd.restarts

        async def cut_off():
            await self._etcd.disturbed.until(
                lambda: self._is_broken or self._etcd.restarts != restarts
            )
            raise StoreError("the watch was cut off")

        async with aclosing(self._etcd.watch(*keys, after=after)) as batches:
            while True:
                batch = await race(cut_off(), anext(batches))
                await asyncio.sleep(self._random.expovariate(200))
                yield batch
