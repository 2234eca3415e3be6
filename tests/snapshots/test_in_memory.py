"""Which snapshots a restart finds in memory, and which it leaves for the next restart."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch.distributed as dist

from elastic_agent.runtime.errors import PeerLostError
from elastic_agent.runtime.snapshots import peers
from elastic_agent.runtime.snapshots.buffer import Label, version_of
from elastic_agent.runtime.state.agreement import Agreement, Taken
from elastic_agent.runtime.state.schedule import Faults, Schedule
from elastic_agent.runtime.state.sources import Sources
from elastic_agent.runtime.threads import in_thread
from tests.snapshots.seats import SEATS, SIZE, Node, at_once, making_nodes, version


@pytest.fixture
def new_node(monkeypatch):
    with making_nodes(monkeypatch) as make:
        yield make


@pytest.fixture
def nodes(new_node):
    """Step 1 is complete. All have taken step 2, but only rank 0's copy of it has arrived."""
    nodes = [new_node(rank) for rank in range(SEATS)]
    at_once(nodes, Node.begin_round, dist.HashStore())
    at_once(nodes, Node.take, 1)
    at_once(nodes, Node.send, 1)
    at_once(nodes, Node.take, 2)
    nodes[1].buffers.offer(1, version(2), {})
    nodes[0].send(2)
    return nodes


def take_step_3_in_a_third_buffer(nodes):
    for node in nodes:
        assert node.service.reserve_third_buffer(2 * SIZE)
        node.take(3)


def restart(node, store):
    in_memory = node.begin_round(store)
    restored = (
        Sources(node.attachment, None, node.collectives, None, None, in_memory).find(None).restored
    )
    schedule = Schedule(0, overhead=None, save_every=None, only_to_save=False, faults=Faults())
    node.agreement = Agreement(
        node.attachment,
        node.collectives,
        restored,
        schedule,
        Mock(),
        Mock(),
        last_commit=int,
        on_loss=Mock(),
    )
    node.agreement._is_paired = True  # The keepers stay the same.
    return restored.step


def send_restored(node, step):
    node.agreement.follow(Taken(version(step), None, SIZE, is_urgent=True))


def step_after_losing(rank, nodes, new_node):
    """Return the newest version that the job has with a spare in that seat."""
    nodes = [new_node(rank) if node.rank == rank else node for node in nodes]
    found = at_once(nodes, Node.begin_round, dist.HashStore())
    return next(iter(found[0]), None)


def test_a_snapshot_is_complete_only_if_every_rank_has_a_copy(nodes):
    found = at_once(nodes, Node.begin_round, dist.HashStore())
    assert [list(one.items()) for one in found] == [
        [(version(2), False), (version(1), True)]
    ] * SEATS


def test_sending_a_restored_snapshot_spares_the_complete_one(nodes, new_node, monkeypatch):
    take_step_3_in_a_third_buffer(nodes)
    nodes[2].take(4, [version(1)], at_exit=True)  # `sys.exit(1)` overwrites step 2.
    assert at_once(nodes, restart, dist.HashStore()) == [3] * SEATS

    def break_off(channel, buffer, layout, label):
        buffer.begin(layout)
        raise OSError

    monkeypatch.setattr(peers, "_receive", break_off)
    for sending in [in_thread(partial(send_restored, node, 3)) for node in nodes]:
        assert isinstance(sending.exception(90), PeerLostError)
    for rank in range(SEATS):
        assert step_after_losing(rank, nodes, new_node) == version(1)


def test_fetching_a_snapshot_spares_the_complete_one(nodes, new_node):
    nodes[0].take(3, [version(1)], at_exit=True)  # `sys.exit(1)` overwrites step 2.
    assert at_once(nodes, restart, dist.HashStore()) == [2] * SEATS
    assert step_after_losing(1, nodes, new_node) == version(1)


def test_a_snapshot_at_exit_spares_the_complete_one(nodes, new_node):
    take_step_3_in_a_third_buffer(nodes)
    at_once(nodes, restart, dist.HashStore())
    for node in nodes:
        node.take(4, node.agreement.kept_versions, at_exit=True)
    assert step_after_losing(1, nodes, new_node) == version(1)


def test_a_restored_snapshot_replaces_the_complete_one_once_it_is_sent(nodes, new_node):
    take_step_3_in_a_third_buffer(nodes)
    at_once(nodes, restart, dist.HashStore())
    at_once(nodes, send_restored, 3)
    assert {node.agreement.kept_versions for node in nodes} == {(None, version(3))}
    assert step_after_losing(1, nodes, new_node) == version(3)


def test_snapshots_from_before_a_rollback_are_discarded(nodes):
    later = version_of(1, "session", round_=1)
    for node in nodes:
        buffer = node.buffers.own[0]
        buffer.clear()
        buffer.seal(Label("series", node.rank, later))
    found = at_once(nodes, partial(Node.begin_round, rolled_back_in=1), dist.HashStore())
    assert [list(versions) for versions in found] == [[later]] * SEATS
    assert [node.buffers.own_versions() for node in nodes] == [{later}] * SEATS
