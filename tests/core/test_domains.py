"""Spares and failure domains."""

from dataclasses import replace

import pytest

from rendezvous.core.decide import decide
from rendezvous.core.gang import Timers
from rendezvous.records.base import Endpoint
from rendezvous.records.nodes import NodeHistory
from rendezvous.records.state import HeldSnapshot, HeldState
from tests.core.test_decisions import CRASH, JUDGE, reporting, stopped, without


def in_domains(gang, **domains):
    def placed(records):
        return {a: one.replace(failure_domain=domains.get(a, "")) for a, one in records.items()}

    return replace(gang, members=placed(gang.members), seats=placed(gang.seats))


def changed(gang, agent, **fields):
    return replace(gang, members=gang.members | {agent: gang.members[agent].replace(**fields)})


def takers(gang):
    return {move.seat.number: move.seat.agent for move in decide(gang, Timers(), JUDGE).moves}


@pytest.mark.parametrize(
    ("domains", "suspects", "taker"),
    [
        ({"b": "R", "c": "S", "d": "R"}, "", "d"),
        ({"b": "R", "c": "S", "d": "R"}, "d", "c"),
        ({"b": "R", "c": "S", "d": "T"}, "", "c"),
        ({"c": "S"}, "", "c"),  # Two nodes without a domain do not share one.
    ],
)
def test_a_spare_comes_from_the_lost_seats_domain_unless_it_is_a_suspect(domains, suspects, taker):
    nodes = {node: NodeHistory(times_blamed=1) for node in suspects}
    gang = in_domains(stopped("ab", "cd", nodes=nodes), **domains)
    assert takers(without(gang, "b")) == {1: taker}


def test_the_domain_counts_for_more_than_a_warm_start():
    gang = changed(in_domains(stopped("ab", "cd"), b="R", d="R"), "c", warm=True)
    assert takers(without(gang, "b")) == {1: "d"}


def test_each_of_several_lost_seats_gets_a_spare_from_its_own_domain():
    gang = in_domains(stopped("abc", "def"), b="R", c="S", d="S", e="S", f="R")
    assert takers(replace(without(without(gang, "b"), "c"), evicted={"b", "c"})) == {1: "f", 2: "d"}


def test_a_blamed_seat_moves_within_its_domain():
    gang = in_domains(stopped("ab", "cd"), b="R", c="S", d="R")
    assert takers(reporting(gang, b=CRASH)) == {1: "d"}


def test_a_spare_is_sent_to_the_address_of_the_snapshot_interface():
    state = HeldState(snapshots=(HeldSnapshot(seat=1, version="v", step=1),))
    snapshots = {"snapshot_port": 7, "state": state}
    gang = changed(stopped("ab", "c"), "a", snapshot_address="fast", snapshots=snapshots)
    [move] = decide(without(gang, "b"), Timers(), JUDGE).moves
    assert move.seat.sources == (Endpoint(address="fast", port=7),)
