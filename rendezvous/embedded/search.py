"""Looking at the addresses where the job's etcd may be."""

import asyncio
import contextlib
from collections.abc import Sequence

from rendezvous.core.takeover import is_later
from rendezvous.embedded import Site
from rendezvous.keys import Keys
from rendezvous.records import Endpoint, Job, Takeover, Terms
from rendezvous.store import Put, Snapshot, Store, StoreError


class Search:
    def __init__(self, site: Site, keys: Keys) -> None:
        self._site, self._keys = site, keys
        self._stores: dict[Endpoint, Store] = {}  # kept, because logging in is costly for etcd

    def close(self) -> None:
        for store in self._stores.values():
            store.close()

    async def look(self, etcd: Endpoint) -> Snapshot | StoreError:
        keys = self._keys
        if etcd not in self._stores:
            self._stores[etcd] = self._site.open_store(etcd)
        wanted = (keys.job, keys.census, keys.takeover, keys.later_takeover)
        try:
            return await self._stores[etcd].read(*wanted)
        except StoreError as error:
            return error

    async def latest(self, first: Endpoint, others: Sequence[Endpoint]) -> Takeover | None:
        """Return the latest takeover that answers, or None if only the first etcd does.

        Raises `StoreError` if there is neither.
        """
        keys = self._keys
        sights = await asyncio.gather(*map(self.look, dict.fromkeys([first, *others])))
        best = None
        for found in (sight for sight in sights if isinstance(sight, Snapshot)):
            for key in (keys.takeover, keys.later_takeover):
                takeover = found.readable(key, Takeover)
                if takeover and is_later(takeover, best) and await self._is_running(takeover):
                    best = takeover
        if best is None and isinstance(sights[0], StoreError):
            raise sights[0]
        return best

    async def tell(self, etcd: Endpoint, takeover: Takeover, terms: Terms) -> Takeover | None:
        """Tell an etcd that has the same job of `takeover`. Return the one that began that etcd."""
        keys, found = self._keys, await self.look(etcd)
        if isinstance(found, StoreError):
            return None
        job = found.readable(keys.job, Job)
        if job is None or job.terms.submission != terms.submission:
            return None
        own, told = (found.readable(key, Takeover) for key in (keys.takeover, keys.later_takeover))
        if is_later(takeover, own) and told != takeover:
            with contextlib.suppress(StoreError):
                await self._stores[etcd].write([Put(keys.later_takeover, takeover.encode())], {})
        return own

    async def _is_running(self, takeover: Takeover) -> bool:
        found = await self.look(takeover.etcd)
        return isinstance(found, Snapshot) and found.value_of(self._keys.takeover) is not None
