"""Looking at the addresses where the job's etcd may be."""

import asyncio
import contextlib
from collections.abc import Sequence

from rendezvous.core.takeover import is_later
from rendezvous.embedded import EtcdHost
from rendezvous.keys import Keys
from rendezvous.records.agents import Takeover
from rendezvous.records.base import Endpoint
from rendezvous.records.job import Job
from rendezvous.records.spec import JobSpec
from rendezvous.store import Put, ReadResult, Store, StoreError


class Search:
    def __init__(self, etcd_host: EtcdHost, keys: Keys) -> None:
        self._etcd_host, self._keys = etcd_host, keys
        self._stores: dict[Endpoint, Store] = {}  # kept, because logging in is costly for etcd

    def close(self) -> None:
        for store in self._stores.values():
            store.close()

    async def look(self, etcd: Endpoint) -> ReadResult | StoreError:
        keys = self._keys
        if etcd not in self._stores:
            self._stores[etcd] = self._etcd_host.open_store(etcd)
        wanted = (keys.job, keys.membership, keys.takeover, keys.later_takeover)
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
        for found in (sight for sight in sights if isinstance(sight, ReadResult)):
            for key in (keys.takeover, keys.later_takeover):
                takeover = found.readable(key, Takeover)
                if takeover and is_later(takeover, best) and await self._is_running(takeover):
                    best = takeover
        if best is None and isinstance(sights[0], StoreError):
            raise sights[0]
        return best

    async def tell(self, etcd: Endpoint, takeover: Takeover, spec: JobSpec) -> Takeover | None:
        """Tell an etcd that has the same job of `takeover`. Return the one that began that etcd."""
        keys, found = self._keys, await self.look(etcd)
        if isinstance(found, StoreError):
            return None
        job = found.readable(keys.job, Job)
        if job is None or job.spec.submission != spec.submission:
            return None
        own, told = (found.readable(key, Takeover) for key in (keys.takeover, keys.later_takeover))
        if is_later(takeover, own) and told != takeover:
            with contextlib.suppress(StoreError):
                await self._stores[etcd].write([Put(keys.later_takeover, takeover.encode())], {})
        return own

    async def _is_running(self, takeover: Takeover) -> bool:
        found = await self.look(takeover.etcd)
        return isinstance(found, ReadResult) and found.value_of(self._keys.takeover) is not None
