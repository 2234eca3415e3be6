"""Nodes that are alive and wrong, as the workers and the tests of the network meet them."""

import asyncio

from tests.support import outputs

# These make a collective hang. Only the last passes the agents' own TCP.
BAD_LINKS = ("is cut off", "accepts no connections", "drops large packets", "has a bad fabric port")
KINDS = ("crashes", "hangs", *BAD_LINKS)
NO_STORE = "torch.distributed.DistNetworkError: The client socket has timed out after 60000ms"


class Flaws:
    def __init__(self, world):
        self._world = world
        self.of_nodes = {}  # one of KINDS, by node
        self.slowness = {}  # by node, or by rank
        self.full_devices = set()  # nodes
        self.error_of = lambda worker: None  # what each worker raises soon after its start
        self.tested = []  # for each call: the node, and whether it was with a collective

    def give(self, node, kind):
        self.of_nodes[node] = kind
        for worker in self._world.running:
            self.on_start(worker)

    def on_start(self, worker):
        kind, error = self.of_nodes.get(worker.process.node), self.error_of(worker)
        host = worker.master.address
        worker.is_stuck |= kind == "hangs"
        if kind == "crashes":
            self._end_soon(worker, signal=11)
        elif error:
            self._end_soon(worker, exit_code=1, stderr=outputs.traceback(error))
        elif host != worker.process.id and self._of_agent(host) in BAD_LINKS[:2]:
            self._end_soon(worker, exit_code=1, stderr=outputs.traceback(NO_STORE))

    def has_bad_link(self, workers):
        return any(self.of_nodes.get(worker.process.node) in BAD_LINKS for worker in workers)

    def is_held_up(self, worker, peers):
        """A tenth of the slowest rank's step goes on the collectives themselves."""
        if not self.slowness:
            return False
        slowest = max(map(self._step_of, peers))
        return self._world.random.random() > 0.9 * self._step_of(worker) / slowest

    async def test_link(self, process, partner, *, has_collective):
        self.tested.append((process.node, has_collective))
        other = next(p for p in self._world.processes if p.id == partner.agent)
        ours, theirs = self.of_nodes.get(process.node), self.of_nodes.get(other.node)
        if has_collective and process.node in self.full_devices:
            return None
        if has_collective:
            is_bad = ours in BAD_LINKS or theirs in BAD_LINKS or other.node in self.full_devices
        else:
            is_bad = theirs in BAD_LINKS[:3] or ours in ("is cut off", "drops large packets")
        is_bad |= not other.is_alive
        await asyncio.sleep(9 if is_bad else 0.01)
        return "it did not end" if is_bad else ""

    def _of_agent(self, agent):
        return self.of_nodes.get(next(p.node for p in self._world.processes if p.id == agent))

    def _step_of(self, worker):
        return self.slowness.get(worker.process.node, self.slowness.get(worker.rank, 1))

    def _end_soon(self, worker, **how):
        seconds = self._world.random.uniform(0.1, 0.9)
        asyncio.get_running_loop().call_later(seconds, lambda: worker.end(**how))
