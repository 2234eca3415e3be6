"""Seats of one rank each, in threads, whose snapshot services send real copies."""

import contextlib
import os
import random
import socket
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

from elastic_agent.runtime.snapshot_server.service import SnapshotService
from elastic_agent.runtime.snapshots import peers
from elastic_agent.runtime.snapshots.buffer import Entry, Label, Layout, version_of
from elastic_agent.runtime.snapshots.buffers import PER_RANK, Buffers, free_of
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.state.in_memory import versions_in_memory
from elastic_agent.runtime.state.placement import pair_by_content
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import in_thread

SEATS, SHARDS, SIZE = 4, 2, 1 << 20


def version(step):
    return version_of(step, "session")


def tensors_of(rank):
    """As under HSDP, ranks 0 and 2 have one shard, and ranks 1 and 3 the other."""
    return {"shard": random.Random(rank % SHARDS).randbytes(SIZE), "generator": bytes([rank]) * 64}


class CountingLink(socket.socket):
    def __init__(self, connection, node):
        super().__init__(fileno=connection.detach())
        self._node = node

    def recv_into(self, view):
        count = super().recv_into(view)
        self._node.received += count
        return count


class Node:
    """A seat of one rank."""

    def __init__(self, stack, rank, domain=""):
        self.rank, self.domain, self.received, self.reports = rank, domain, 0, []
        fds = [os.memfd_create("snapshot") for _ in range(PER_RANK + 1)]
        for fd in fds:
            stack.callback(os.close, fd)
        self.buffers, self._fingerprints = Buffers(fds[1:]), Fingerprints(fds[0], 1)
        self._memory = Memory(self.buffers.all)
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        in_thread(self._accept)

    def _accept(self):
        while True:
            link = CountingLink(self._listener.accept()[0], self)
            served = [self.buffers], self._memory, self._fingerprints
            in_thread(partial(peers.serve, link, "", *served))

    def begin_round(self, store, rolled_back_in=0):
        self.collectives = StoreCollectives(store, "session", self.rank, SEATS)
        self.collectives.timeout = timedelta(seconds=60)
        self.service = SnapshotService(
            self.buffers,
            self._memory,
            "series",
            self.rank,
            report=lambda *message: self.reports.append(message),
            fingerprints=self._fingerprints,
        )
        self.attachment = SimpleNamespace(
            is_the_agents=True,
            rank=self.rank,
            contact=list(self._listener.getsockname()),
            failure_domain=self.domain,
            shared_node="",
            step_rules={"rolled_back_in": rolled_back_in, "trial": None},
            series="series",
            buffers=self.buffers,
            snapshot_server=self.service,
        )
        return versions_in_memory(self.attachment, self.collectives)

    def take(self, step, keeping=None, *, at_exit=False):
        """Spare the versions `keeping`, or by default the step before."""
        tensors = tensors_of(self.rank)
        layout = Layout({n: Entry("torch.uint8", [len(t)], len(t)) for n, t in tensors.items()})
        self.service.reserve(layout.size)
        buffer = free_of(self.buffers.own_in_use, *(keeping or [version(step - 1)]))
        for name, place in buffer.begin(layout).items():
            place[:] = tensors[name]
        buffer.seal(Label("series", self.rank, version(step), at_exit))

    def pair(self, step):
        pair_by_content(self.attachment, self.collectives, version(step))

    def send(self, step):
        self.service.send_copy(version(step), version(step - 1), True)

    def fetch(self, step):
        self.service.fetch(version(step))
        snapshot = self.buffers.read("series", self.rank, version(step))
        return {name: bytes(data) for name, data in snapshot.data.items()}


@contextlib.contextmanager
def making_nodes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(SEATS))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with contextlib.ExitStack() as stack:
        yield partial(Node, stack)


def at_once(nodes, method, *arguments):
    calls = [in_thread(partial(method, node, *arguments)) for node in nodes]
    return [call.result(90) for call in calls]
