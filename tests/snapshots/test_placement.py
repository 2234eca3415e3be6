"""Ranks in threads agree on their keepers, and their snapshot services send real copies."""

import pytest
import torch.distributed as dist

from tests.snapshots.seats import SEATS, SIZE, Node, at_once, making_nodes, tensors_of, version


@pytest.fixture
def new_node(monkeypatch):
    with making_nodes(monkeypatch) as make:
        yield make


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
    assert [next(iter(versions)) for versions in found] == [version(step)] * SEATS
    assert nodes[1].fetch(step) == tensors_of(1)


def test_rank_0_reports_the_copies_that_stay_in_their_domain(new_node):
    nodes = [new_node(rank, domain) for rank, domain in enumerate("BAAA")]
    at_once(nodes, Node.begin_round, dist.HashStore())
    assert [node.reports for node in nodes] == [[("exposed", 2, "A")], [], [], []]
