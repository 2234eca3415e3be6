"""Ranks in threads agree on their keepers, and their snapshot services send real copies."""

import contextlib
import os
import random
import socket
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch.distributed as dist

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

    def begin_round(self, store):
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
            step_rules={"rolled_back_in": 0},
            snapshot_server=self.service,
        )
        return versions_in_memory(self.attachment, self.collectives)

    def take(self, step):
        tensors = tensors_of(self.rank)
        layout = Layout({n: Entry("torch.uint8", [len(t)], len(t)) for n, t in tensors.items()})
        self.service.reserve(layout.size)
        buffer = free_of(self.buffers.own_in_use, version(step - 1))
        for name, place in buffer.begin(layout).items():
            place[:] = tensors[name]
        buffer.seal(Label("series", self.rank, version(step)))

    def pair(self, step):
        pair_by_content(self.attachment, self.collectives, version(step))

    def send(self, step):
        self.service.send_copy(version(step), version(step - 1))

    def fetch(self, step):
        self.service.fetch(version(step))
        snapshot = self.buffers.read("series", self.rank, version(step))
        return {name: bytes(data) for name, data in snapshot.data.items()}


@pytest.fixture
def new_node(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(SEATS))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with contextlib.ExitStack() as stack:
        yield partial(Node, stack)


def at_once(nodes, method, *arguments):
    calls = [in_thread(partial(method, node, *arguments)) for node in nodes]
    return [call.result(90) for call in calls]


def paired_at_step_1(nodes):
    """Step 0 is complete, and step 1 has yet to be sent."""
    at_once(nodes, Node.begin_round, dist.HashStore())
    at_once(nodes, Node.take, 0)
    at_once(nodes, Node.send, 0)
    at_once(nodes, Node.take, 1)
    at_once(nodes, Node.pair, 1)
    return nodes


def test_twins_that_are_not_adjacent_send_almost_nothing(new_node):
    nodes = paired_at_step_1([new_node(rank) for rank in range(SEATS)])
    before = sum(node.received for node in nodes)
    assert before > SEATS * SIZE
    at_once(nodes, Node.send, 1)
    assert sum(node.received for node in nodes) - before < SIZE / 100


@pytest.mark.parametrize(("senders", "step"), [([], 0), ([0, 2], 0), ([0, 1, 2, 3], 1)])
def test_a_spare_finds_its_copy_at_any_point_in_a_change_of_keepers(new_node, senders, step):
    nodes = paired_at_step_1([new_node(rank) for rank in range(SEATS)])
    at_once([nodes[rank] for rank in senders], Node.send, 1)
    nodes[1] = new_node(1)
    found = at_once(nodes, Node.begin_round, dist.HashStore())
    assert [versions[0] for versions in found] == [version(step)] * SEATS
    assert nodes[1].fetch(step) == tensors_of(1)


def test_rank_0_reports_the_copies_that_stay_in_their_domain(new_node):
    nodes = [new_node(rank, domain) for rank, domain in enumerate("BAAA")]
    at_once(nodes, Node.begin_round, dist.HashStore())
    assert [node.reports for node in nodes] == [[("exposed", 2, "A")], [], [], []]
