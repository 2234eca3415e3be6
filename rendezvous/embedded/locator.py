"""Finds the embedded etcd that an agent should use, and runs it or forwards to it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from rendezvous.core.takeover import KEPT_ETCDS, is_later, precedence
from rendezvous.embedded import EtcdHost
from rendezvous.embedded.store import MovableStore
from rendezvous.records.agents import Membership, Takeover
from rendezvous.records.base import Endpoint
from rendezvous.records.job import Job
from rendezvous.records.spec import JobSpec
from rendezvous.settings import JoinRequest
from rendezvous.store import Put, ReadResult, Store, StoreError
from rendezvous.util.aio import forever, now, race

TELL_EVERY = 0.5
LOOKUPS_PER_SECOND = 50


class EtcdLocator:
    """A locator lasts as long as the agent's process, which may join the job more than once."""

    def __init__(self, request: JoinRequest, etcd_host: EtcdHost) -> None:
        settings = request.settings
        self.etcd_host, self._keys = etcd_host, settings.keys
        self.is_at_first_address = request.hosts_etcd
        self.first, *self._others = (
            Endpoint(address=host, port=port) for host, port in settings.all_endpoints
        )
        self._probes: dict[Endpoint, Store] = {}  # reused, as a new connection is costly for etcd
        self.store = MovableStore(etcd_host.open_store(self.first), self._keys, self.hear_of)
        self.changed = self.store.changed
        self.heard: list[Takeover] = []  # known takeovers, running or not, the latest first
        # Limit lookups of other nodes, or a large job that awaits its first node would swamp DNS.
        self._ask_others_at, self._ask_others_every = now(), request.size / LOOKUPS_PER_SECOND
        self._runs_first_etcd = False
        self._own: asyncio.Task[None] | None = None  # runs the etcd of this agent's takeover
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def takeover(self) -> Takeover | None:
        return self.store.takeover

    @property
    def runs_etcd(self) -> bool:
        return self._runs_first_etcd or self._own is not None

    @property
    def later_takeovers(self) -> list[Takeover]:
        return [takeover for takeover in self.heard if is_later(takeover, self.takeover)]

    async def run(self) -> None:
        """Serve the job's port until cancelled. Raises `UsageError` if etcd cannot start on it."""
        try:
            while True:
                await self._serve_port()
        finally:
            self.store.close()
            self._close_probes()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def hear_of(self, takeover: Takeover | None) -> None:
        if takeover and takeover not in self.heard:
            self.heard = sorted([takeover, *self.heard], key=precedence, reverse=True)[:KEPT_ETCDS]
            self.changed.notify()

    async def find(self) -> None:
        """Move to the latest etcd that answers. Raises `StoreError` if none does."""
        others = [takeover.etcd for takeover in self.heard]
        if now() >= self._ask_others_at:
            others += self._others
        try:
            self.move(await self._latest_takeover(others))
        except StoreError:
            self.move(None)
            if now() >= self._ask_others_at:
                self._ask_others_at = now() + self._ask_others_every
            raise
        self._close_probes()  # Otherwise etcd would keep an extra idle connection per agent.

    async def probe(self, etcd: Endpoint) -> ReadResult | StoreError:
        """Read which job an etcd has, and which takeovers it knows of."""
        keys = self._keys
        if etcd not in self._probes:
            self._probes[etcd] = self.etcd_host.open_store(etcd)
        wanted = (keys.job, keys.membership, keys.takeover, keys.later_takeover)
        try:
            return await self._probes[etcd].read(*wanted)
        except StoreError as error:
            return error

    def _close_probes(self) -> None:
        for store in self._probes.values():
            store.close()

    async def _latest_takeover(self, others: list[Endpoint]) -> Takeover | None:
        """Return None if only the first etcd answers. Raises `StoreError` if no etcd does."""
        results = await asyncio.gather(*map(self.probe, dict.fromkeys([self.first, *others])))
        best = None
        for found in (result for result in results if isinstance(result, ReadResult)):
            for key in (self._keys.takeover, self._keys.later_takeover):
                takeover = found.readable(key, Takeover)
                if takeover and is_later(takeover, best) and await self._is_running(takeover):
                    best = takeover
        if best is None and isinstance(results[0], StoreError):
            raise results[0]
        return best

    async def _is_running(self, takeover: Takeover) -> bool:
        found = await self.probe(takeover.etcd)
        return isinstance(found, ReadResult) and self._keys.takeover in found.entries

    def move(self, takeover: Takeover | None) -> None:
        if takeover == self.takeover:
            return
        if self._own:
            self._own.cancel()
        self._own = None
        self.hear_of(takeover)
        etcd = takeover.etcd if takeover else self.first
        self.store.move(self.etcd_host.open_store(etcd), takeover)

    async def take_over(
        self, describe: Callable[[int], tuple[Takeover, Membership]], spec: JobSpec
    ) -> bool:
        """Start an etcd and move to it. `describe` is given its port.

        Return False if the old etcd has answered meanwhile, as the job may have continued there.
        Raises `UsageError` or `StoreError` if the new etcd does not start.
        """
        loop, began = asyncio.get_running_loop(), now()
        port: asyncio.Future[int] = loop.create_future()
        described: asyncio.Future[Takeover] = loop.create_future()

        async def run_etcd() -> None:
            await race(self.etcd_host.run_etcd(port.set_result), self._tell_others(described, spec))

        self._tasks.add(task := asyncio.create_task(run_etcd()))
        task.add_done_callback(self._tasks.discard)
        try:
            await race(asyncio.shield(task), asyncio.shield(port))
            takeover, membership = describe(port.result())
            records = {self._keys.takeover: takeover, self._keys.membership: membership}
            with contextlib.closing(self.etcd_host.open_store(takeover.etcd)) as store:
                await store.write([Put(key, value.encode()) for key, value in records.items()], {})
        except BaseException:
            task.cancel()
            raise
        if self.store.answered_at > began:
            task.cancel()
            return False
        described.set_result(takeover)
        self.move(takeover)
        self._own = task
        return True

    async def _tell_others(self, described: Awaitable[Takeover], spec: JobSpec) -> None:
        """Keep announcing this takeover at the earlier etcds' addresses.

        An earlier host may only have been cut off, or a newcomer may start an etcd there afresh.
        """
        takeover = await described

        async def tell(etcd: Endpoint) -> None:
            while True:
                await self._tell(etcd, takeover, spec)
                await asyncio.sleep(TELL_EVERY)

        await race(*map(tell, (self.first, *takeover.earlier)))

    async def _tell(self, etcd: Endpoint, takeover: Takeover, spec: JobSpec) -> None:
        """If `etcd` has this job, tell it of `takeover`, and note the takeover that started it."""
        keys, found = self._keys, await self.probe(etcd)
        if isinstance(found, StoreError):
            return
        job = found.readable(keys.job, Job)
        if job is None or job.spec.submission != spec.submission:
            return
        own, told = (found.readable(key, Takeover) for key in (keys.takeover, keys.later_takeover))
        if is_later(takeover, own) and told != takeover:
            with contextlib.suppress(StoreError):
                await self._probes[etcd].write([Put(keys.later_takeover, takeover.encode())], {})
        self.hear_of(own)

    async def _serve_port(self) -> None:
        """Run etcd on the job's port, forward the port or leave it free, until that must change."""

        def use() -> tuple[Takeover | None, bool]:
            # An agent that has lost the etcd frees the port, so a newcomer can start one there.
            return self.takeover, bool(self.takeover) and not self.store.is_failing

        takeover, forwards = present = use()
        if takeover and forwards:
            work = self.etcd_host.forward(takeover.etcd)
        elif takeover is None and self.is_at_first_address:
            work = self.etcd_host.run_first_etcd(self._note_first_etcd)
        else:
            work = forever()
        try:
            await race(work, self.changed.until(lambda: use() != present))
        finally:
            self._runs_first_etcd = False

    def _note_first_etcd(self) -> None:
        self._runs_first_etcd = True
        self.changed.notify()
