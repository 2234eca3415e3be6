"""A node that is new to its seat fetches the seat's snapshot before `restore` asks for it."""

import contextlib
import os
import socket
import threading

import pytest

from elastic_agent.runtime.snapshot_server.prefetch import Prefetch
from elastic_agent.runtime.snapshot_server.service import SnapshotService
from elastic_agent.runtime.snapshots import peers
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.threads import in_thread
from tests.snapshots.test_peers import SAME, Node, version
from tests.support.cluster import until


class Link(socket.socket):
    """A source's end of a connection, which calls `in_transfer` before it sends tensors."""

    def __init__(self, connection, in_transfer):
        super().__init__(fileno=connection.detach())
        self._in_transfer = in_transfer

    def send(self, data):
        if len(data) > 4096:
            self._in_transfer()
        return super().send(data)


class Move:
    """Rank 0 has steps 1 and 2 on `source`, and moves to `spare`."""

    def __init__(self, stack):
        self.source, self.spare = Node(stack, 0), Node(stack, 0)
        for step in (1, 2):
            self.source.take(step, weights=SAME, count=bytes([step]))
        fds = [os.memfd_create("fingerprints") for _ in range(2)]
        for fd in fds:
            stack.callback(os.close, fd)
        self._theirs, ours = (Fingerprints(fd, 1) for fd in fds)
        self._theirs.keep("series", 0, version(2), "a fingerprint", is_copy=True)
        self.in_transfer, self.forbidden = lambda: None, set()
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        self.sources = [self._listener.getsockname()]
        in_thread(self._serve)
        own = self.spare.buffers, self.spare.memory
        self.prefetch = Prefetch(
            *own, ours, 0, secret="secret", may_be_restored=lambda one: one not in self.forbidden
        )
        self.service = SnapshotService(
            *own,
            "series",
            0,
            report=print,
            secret="secret",
            fingerprints=ours,
            prefetch=self.prefetch,
        )

    def hold_a_prefetch(self):
        """Return the prefetch in the middle of its transfer, and an event that lets it go on."""
        has_begun, may_go_on = threading.Event(), threading.Event()
        self.in_transfer = lambda: has_begun.set() or may_go_on.wait(60)
        running = in_thread(lambda: self.prefetch.run(self.sources))
        assert has_begun.wait(60)
        self.in_transfer = lambda: None
        return running, may_go_on

    def restore(self, step):
        self.service.versions([(self.sources[0], [version(1), version(2)])], 60)
        self.service.fetch(version(step))

    def _serve(self):
        while True:
            link = Link(self._listener.accept()[0], lambda: self.in_transfer())
            arguments = link, "secret", [self.source.buffers], self.source.memory, self._theirs
            threading.Thread(target=peers.serve, args=arguments, daemon=True).start()


@pytest.fixture
def move():
    with contextlib.ExitStack() as stack:
        yield Move(stack)


def test_restore_waits_for_the_transfer_under_way_and_makes_no_other(move):
    _, may_go_on = move.hold_a_prefetch()
    restoring = in_thread(lambda: move.restore(2))
    until(lambda: move.prefetch._is_over)
    may_go_on.set()
    restoring.result()
    assert move.spare.has(0) == {version(2): {"weights": SAME, "count": b"\2"}}
    assert move.service.fingerprint(version(2)) == "a fingerprint"
    allocated = move.spare.buffers.own[0].allocated
    assert move.service.transferred() - allocated == move.prefetch.transferred > len(SAME)


@pytest.mark.parametrize("source", ["memory", "disk"])
def test_a_prefetch_of_another_step_is_cut_short(move, source):
    running, may_go_on = move.hold_a_prefetch()
    if source == "memory":
        move.restore(1)
    else:
        move.service.reserve(1)
    may_go_on.set()
    running.result()
    assert list(move.spare.has(0)) == ([version(1)] if source == "memory" else [])


def test_a_version_that_may_not_be_restored_is_not_fetched(move):
    move.forbidden = {version(2)}
    move.prefetch.run(move.sources)
    assert list(move.spare.has(0)) == [version(1)]


def test_the_snapshots_of_a_former_seat_are_not_overwritten(move):
    move.spare.rank = 1
    for step in (1, 2):
        move.spare.take(step, weights=b"another seat's")
    move.prefetch.run(move.sources)
    assert len(move.spare.has(1)) == 2


@pytest.mark.parametrize("failures", [1, 100])
def test_a_broken_transfer_is_tried_again_and_does_no_harm(move, failures):
    left = iter(range(failures))

    def fail():
        if next(left, None) is not None:
            raise ConnectionError

    move.in_transfer = fail
    move.prefetch.run(move.sources)
    assert bool(move.spare.has(0)) == (failures == 1)
    move.in_transfer = lambda: None
    move.restore(2)
    assert move.spare.has(0)[version(2)]["weights"] == SAME
