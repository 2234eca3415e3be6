"""A world in which the agents run the etcd, and the network can be split in any way."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import replace

from rendezvous.embedded.locator import EtcdLocator
from rendezvous.errors import UsageError
from rendezvous.participant import Connections
from rendezvous.records.base import Endpoint
from rendezvous.settings import JoinRequest
from rendezvous.store import CALL_TIMEOUT, StoreError
from rendezvous.store.memory import MemoryStore
from rendezvous.util.aio import forever, race, within
from tests.simulation.world import SETTINGS, Process, World

FIRST, PORT = "a", 1


class Route:
    """A store that is whatever listens at an address, each time that it is called."""

    def __init__(self, process, endpoint):
        self._process, self._endpoint, self._world = process, endpoint, process.world

    def _etcd(self):
        """None if the call is refused, and False if it meets silence."""
        node, endpoint = self._process.node, self._endpoint
        if not self._process.reaches_etcd:
            return False
        while self._process.is_alive and self._world.reaches(node, endpoint.address):
            listener = self._world.listeners.get(endpoint)
            if not isinstance(listener, Endpoint):
                return listener
            node, endpoint = endpoint.address, listener
        return False

    async def _call(self, name, *args, **options):
        world = self._world
        await world.delay()
        await within(CALL_TIMEOUT, world.changed.until(lambda: self._etcd() is not False))
        if not (etcd := self._etcd()):
            raise StoreError("no answer")
        answer = await getattr(etcd, name)(*args, **options)
        await world.delay()
        return answer

    def __getattr__(self, name):
        return lambda *args, **options: self._call(name, *args, **options)

    def close(self):
        pass

    async def watch(self, *keys, after):
        if not (etcd := self._etcd()):
            raise StoreError("no answer")

        async def cut_off():
            await self._world.changed.until(lambda: self._etcd() not in (etcd, False))
            raise StoreError("the watch was cut off")

        async with contextlib.aclosing(etcd.watch(*keys, after=after)) as batches:
            while True:
                batch = await race(cut_off(), anext(batches))
                await self._world.delay()
                await race(cut_off(), self._world.changed.until(lambda: self._etcd() is etcd))
                yield batch


class Host(Process):
    """A simulated agent that is also its own `EtcdHost`."""

    can_run_etcd = True
    reaches_etcd = True  # If not, it may still reach the agent that runs the etcd.
    etcd_fails = False
    etcd_starts_in = 0.35

    def _connect(self):
        world = self.world
        self.peer_port, self._answer, self._listening = next(world.numbers) + PORT, None, set()
        settings = replace(
            SETTINGS,
            endpoints=((FIRST, PORT),),
            peer_endpoints=tuple((node, PORT) for node in world.listed),
            is_embedded=True,
        )
        self._request = JoinRequest(
            settings,
            world.size,
            self.node,
            address=self.node,
            hosts_etcd=self.node == FIRST,
            starter=f"pod{next(world.numbers)}",
        )
        self.locator = EtcdLocator(self._request, self)

    def _arrival(self):
        return self._request, Connections(self.id, self.locator.store, self, self.locator)

    async def _live(self):
        async def live_and_linger():
            await Process._live(self)
            if self.locator.runs_etcd:
                await asyncio.sleep(1)

        await race(live_and_linger(), self.locator.run())

    def kill(self, *, silently):
        self.is_alive = False
        if silently:
            self.world.down.add(self.node)
        if self.worker:
            self.worker.is_alive = False
        for endpoint in list(self._listening):
            self._stop_listening(endpoint)
        self.task.cancel()
        self.world.changed.notify()

    async def until_refused(self, endpoint, agent):
        world = self.world
        peer = next((p for p in world.processes if p.id == agent), None)
        if peer is None or not peer.is_alive or not world.reaches(self.node, peer.node):
            await forever()
        await world.changed.until(lambda: not peer.is_alive and world.reaches(self.node, peer.node))

    def open_store(self, etcd):
        return Route(self, etcd)

    async def answer_calls(self, answer):
        self._answer = answer
        try:
            await forever()
        finally:
            self._answer = None

    async def call(self, peer, call=None):
        if call is None:  # a link test
            return await super().call(peer)
        world = self.world
        await world.delay()
        await world.changed.until(lambda: world.reaches(self.node, peer.address))
        [callee] = (p for p in world.processes if p.peer_port == peer.port)
        if callee.task.done() or not (callee.is_alive or callee.result):
            raise ConnectionRefusedError
        answer = callee._answer(call) if callee._answer else await forever()
        await world.delay()
        return answer

    async def run_first_etcd(self, on_start):
        await self._until_port_is_free()
        await self._listen(PORT, self.world.new_etcd(), on_start, self.etcd_starts_in)

    async def run_etcd(self, on_start):
        if self.etcd_fails:
            raise UsageError("its disk is full")
        port = next(self.world.numbers) + PORT
        await self._listen(port, self.world.new_etcd(), lambda: on_start(port), self.etcd_starts_in)

    async def forward(self, etcd):
        await self._until_port_is_free()
        await self._listen(PORT, etcd, lambda: None, 0)

    async def _until_port_is_free(self):
        while Endpoint(address=self.node, port=PORT) in self.world.listeners:
            await asyncio.sleep(0.25)

    async def _listen(self, port, listener, on_start, seconds):
        endpoint, listeners = Endpoint(address=self.node, port=port), self.world.listeners
        listeners[endpoint] = None
        self._listening.add(endpoint)
        try:
            await asyncio.sleep(seconds)
            listeners[endpoint] = listener
            self.world.changed.notify()
            on_start()
            await forever()
        finally:
            self._stop_listening(endpoint)

    def _stop_listening(self, endpoint):
        if endpoint in self._listening:
            self._listening.remove(endpoint)
            del self.world.listeners[endpoint]
            self.world.changed.notify()


class EmbeddedWorld(World):
    def __init__(self, *args, listed=(), **options):
        super().__init__(*args, **options)
        self.listed = listed  # the nodes in --rdzv-endpoint, after the first
        self.listeners = {}  # by endpoint: an etcd, or the endpoint that it is forwarded to
        self.down = set()
        self._cuts = set()
        self._lease_ids = MemoryStore()._lease_ids

    def start(self, node):
        self.down.discard(node)
        self.processes.append(Host(self, node))
        self.changed.notify()
        return self.processes[-1]

    def on(self, node):
        return next(process for process in reversed(self.processes) if process.node == node)

    def new_etcd(self):
        etcd = MemoryStore()
        etcd._lease_ids = self._lease_ids  # Lease ids differ between real etcds too.
        return etcd

    async def delay(self):
        await asyncio.sleep(self.random.expovariate(200))

    def reaches(self, one, other):
        return not ({one, other} & self.down or frozenset((one, other)) in self._cuts)

    def cut(self, links):
        """Exactly these pairs of nodes cannot reach each other."""
        self._cuts = set(map(frozenset, links))
        self._check_training()
        self.changed.notify()

    def split(self, *parts):
        self.cut(
            (a, b) for one in parts for other in parts if one != other for a in one for b in other
        )

    @property
    def hosts(self):
        return sorted(process.node for process in self.living if process.locator.runs_etcd)

    @property
    def gangs(self):
        """The nodes of each gang that trains: all its ranks run, and reach each other."""
        rounds = defaultdict(list)
        for worker in sorted(self.running, key=lambda worker: worker.rank):
            rounds[worker.master].append(worker.process.node)
        return [
            "".join(nodes)
            for nodes in rounds.values()
            if len(nodes) == self.size and all(self.reaches(a, b) for a in nodes for b in nodes)
        ]

    def peers_of(self, worker):
        return [other for other in self.workers if other.master == worker.master]

    def check_start(self, new):
        ranks = {worker.rank for worker in self.peers_of(new)}
        self.require(new.rank not in ranks, "a rank ran twice in one round")
        self.workers.append(new)
        self._check_training()

    def _check_training(self):
        # Newcomers that fill the seats by themselves have a run of their own, until they are told.
        if len({worker.run for worker in self.running}) == 1:
            self.require(len(self.gangs) <= 1, f"two gangs trained: {self.gangs}")
