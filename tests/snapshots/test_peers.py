"""Snapshots between two nodes' buffers, over real connections."""

import contextlib
import os
import random
import socket

import pytest

from elastic_agent.runtime.errors import PeerLostError
from elastic_agent.runtime.snapshots import peers
from elastic_agent.runtime.snapshots.buffer import Entry, Label, Layout, version_of
from elastic_agent.runtime.snapshots.buffers import PER_RANK, Buffers, free_of
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.threads import in_thread

SIZE = 8 << 20
SAME = random.Random(0).randbytes(SIZE)


def version(step):
    return version_of(step, "session")


class Node:
    def __init__(self, stack, rank):
        self.rank, self._stack = rank, stack
        fds = [os.memfd_create("snapshot") for _ in range(PER_RANK)]
        for fd in fds:
            stack.callback(os.close, fd)
        self.buffers = Buffers(fds)
        self.memory = Memory(self.buffers.all)
        self.serving = None

    def take(self, step, **tensors):
        layout = Layout({n: Entry("torch.uint8", [len(t)], len(t)) for n, t in tensors.items()})
        self.memory.grow(self.buffers.own_in_use, layout.size, "it")
        buffer = free_of(self.buffers.own_in_use, version(step - 1))
        for name, place in buffer.begin(layout).items():
            place[:] = tensors[name]
        buffer.seal(Label("series", self.rank, version(step)))
        snapshot = self.buffers.read("series", self.rank, version(step))
        self.buffers.offer(self.rank, version(step), digests := snapshot.digests(snapshot.entries))
        return snapshot, digests

    def has(self, rank):
        """The content of that rank's snapshots here, by their versions."""
        found = self.buffers.versions("series", rank, self.buffers.all)
        snapshots = {one: self.buffers.read("series", rank, one) for one in found}
        return {one: {n: bytes(t) for n, t in s.data.items()} for one, s in snapshots.items()}

    def peer(self, rank, secret="secret", link=lambda connection: connection):
        """This node as the holder of `rank` sees it."""
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.serving = in_thread(
            lambda: peers.serve(
                link(listener.accept()[0]), "secret", [self.buffers], self.memory, None
            )
        )
        peer = peers.Peer(listener.getsockname(), secret, "series", rank, 60)
        return self._stack.enter_context(contextlib.closing(peer))


@pytest.fixture
def nodes():
    with contextlib.ExitStack() as stack:
        yield [Node(stack, rank) for rank in (0, 1, 0)]


def copy(owner, neighbour, step, peer=None, **tensors):
    neighbour.take(step, same=SAME)
    (peer or neighbour.peer(0)).send_copy(
        version(step), version(step - 1), *owner.take(step, **tensors)
    )


def test_a_spare_gets_all_of_a_copy_that_holds_only_what_differs(nodes):
    owner, neighbour, spare = nodes
    for step in (1, 2, 3):
        copy(owner, neighbour, step, same=SAME, own=bytes([step]) * 100, empty=b"")
    assert sum(buffer.capacity for buffer in neighbour.buffers.copies) < SIZE / 2
    peer = neighbour.peer(0)
    assert sorted(peer.versions()) == [version(2), version(3)]
    peer.fetch(version(3), spare.buffers.own[0], spare.memory)
    assert spare.has(0) == {version(3): {"same": SAME, "own": b"\3" * 100, "empty": b""}}


def test_a_copy_is_gone_once_what_it_borrows_is(nodes):
    owner, neighbour, _ = nodes
    copy(owner, neighbour, 1, same=SAME)
    neighbour.take(2, same=bytes(SIZE))
    assert list(neighbour.has(0)) == [version(1)]
    neighbour.take(3, same=bytes(SIZE))
    assert neighbour.has(0) == {}


def test_a_new_neighbours_copy_spares_the_one_that_a_spare_may_be_fetching(nodes):
    owner, neighbour, newcomer = nodes
    for step in (1, 2):
        copy(owner, neighbour, step, own=b"old")
    newcomer.rank = 2
    neighbour.take(1, same=SAME)  # The job has restored step 1, and seat 2 now sends copies here.
    neighbour.peer(2).send_copy(version(1), version(1), *newcomer.take(1, own=b"new"))
    assert version(1) in neighbour.has(0)
    copy(newcomer, neighbour, 2, peer=neighbour.peer(2), own=b"new")
    assert set(neighbour.has(2)) == {version(1), version(2)}


def test_of_two_copies_of_the_kept_version_the_senders_is_spared(nodes):
    owner, neighbour, other = nodes
    other.rank = 2
    copy(owner, neighbour, 1, own=b"first")
    neighbour.peer(2).send_copy(version(1), version(1), *other.take(1, own=b"second"))
    copy(owner, neighbour, 2, own=b"third")
    assert neighbour.has(0) == {version(1): {"own": b"first"}, version(2): {"own": b"third"}}


def test_a_caller_without_the_secret_learns_nothing(nodes):
    with pytest.raises(PeerLostError, match="not signed with this job's key"):
        nodes[1].peer(0, secret="a guess")


class BadLink(socket.socket):
    """It changes one of the bytes that it receives, or ends there."""

    def __init__(self, connection, at, is_cut):
        super().__init__(fileno=connection.detach())
        self._left, self._is_cut = at, is_cut

    def recv_into(self, view):
        count = super().recv_into(view)
        at, self._left = self._left, self._left - count
        if 0 <= at < count:
            if self._is_cut:
                return 0
            view[at] ^= 1
        return count


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut", "changed"])
@pytest.mark.parametrize("at", [70, 300, *random.Random(1).sample(range(SIZE), 3), SIZE + 200])
def test_a_transfer_that_is_not_intact_leaves_the_copy_before_it_and_no_other(nodes, at, is_cut):
    owner, neighbour, _ = nodes
    copy(owner, neighbour, 1, own=b"1" * SIZE)
    peer = neighbour.peer(0, link=lambda connection: BadLink(connection, at, is_cut))
    with pytest.raises(PeerLostError):
        copy(owner, neighbour, 2, peer, own=b"2" * SIZE)
    neighbour.serving.result()
    assert neighbour.has(0) == {version(1): {"own": b"1" * SIZE}}


def test_a_buffer_keeps_its_snapshot_while_it_grows(nodes):
    nodes[0].take(1, same=SAME)
    nodes[0].take(2, same=SAME * 3)
    assert nodes[0].has(0) == {version(1): {"same": SAME}, version(2): {"same": SAME * 3}}
