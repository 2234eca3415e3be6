"""A world with an external etcd, in which agents can lose that etcd, each other, or both."""

import asyncio
from dataclasses import replace

from rendezvous.util.aio import forever
from tests.simulation.world import Process, World


class Peers:
    """One agent's end of the calls between agents."""

    def __init__(self, process):
        self._process, self._world = process, process.world
        self.peer_port = next(self._world.numbers)
        self.answer = None
        self.calls_made = 0

    def also_sign_with(self, secret):
        assert secret

    async def answer_calls(self, answer):
        self.answer = answer
        try:
            await forever()
        finally:
            self.answer = None

    async def call(self, peer, call):
        world = self._world
        self.calls_made += 1
        [callee] = (p for p in world.processes if p.peers.peer_port == peer.port)
        await asyncio.sleep(world.random.expovariate(200))
        await world.changed.until(lambda: world.reaches(self._process, callee))
        if not callee.is_alive:
            raise ConnectionRefusedError
        if not callee.peers.answer:
            raise ConnectionError("no agent of this job has answered")
        answer = callee.peers.answer(call)
        await asyncio.sleep(world.random.expovariate(200))
        return answer


class CallingProcess(Process):
    def _connect(self):
        super()._connect()
        self.peers = Peers(self)

    def _arrival(self):
        request, connections = super()._arrival()
        return request, replace(connections, peers=self.peers)


class ExternalWorld(World):
    """No agent counts as out of touch here, so `check_start` allows no overlap of two rounds."""

    _cuts = frozenset()

    def start(self, node, **details):
        self.processes.append(CallingProcess(self, node, **details))
        return self.processes[-1]

    def on(self, node):
        return next(process for process in reversed(self.processes) if process.node == node)

    def reaches(self, one, other):
        return other.is_reachable and frozenset((one.node, other.node)) not in self._cuts

    def cut_from_etcd(self, nodes):
        """Exactly these nodes cannot reach etcd."""
        for process in self.living:
            process.link.set_cut(process.node in nodes)

    def split(self, *parts):
        """Nodes of different parts cannot reach each other. With no parts, all can."""
        pairs = (
            (a, b) for one in parts for other in parts if one != other for a in one for b in other
        )
        self._cuts = frozenset(map(frozenset, pairs))
        self.changed.notify()
