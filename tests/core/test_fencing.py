"""The rules that keep a cut-off round from training beside the next."""

import math

import pytest

from rendezvous.core import fencing
from rendezvous.core.decide import decide
from rendezvous.core.gang import Limits, Timers
from rendezvous.core.timing import FENCE_MARGIN, Timing
from rendezvous.keys import Keys
from rendezvous.member.member import Member
from rendezvous.member.timeline import RETURN_WAIT
from tests.core.test_decisions import JUDGE, stopped


@pytest.mark.parametrize(("size", "node_lost"), [(1, 1), (2, 4), (2, 20), (1024, 20), (2700, 20)])
def test_workers_are_killed_before_their_agent_can_count_as_lost(size, node_lost):
    timing = Timing(size, node_lost)
    lease = Member(None, Keys("/", "job"), None, timing).lease
    due = fencing.stop_at(timing, renewed=0, ruled_out=-math.inf, began=node_lost / 2)
    assert node_lost < due <= lease.seconds + RETURN_WAIT - FENCE_MARGIN


def test_an_agent_that_wakes_from_a_freeze_calls_the_roll_before_it_kills():
    assert fencing.stop_at(Timing(2, 20), renewed=0, ruled_out=-math.inf, began=100) > 102


def test_the_wait_for_workers_that_do_not_die_has_a_limit():
    gang = stopped("A", "S")
    del gang.members["A"]
    decision = decide(gang, Timers(), JUDGE)
    assert fencing.ends_lost_workers(decision)
    contacts, limits = {"A": "has_workers"}, Limits(stop=100)
    assert "workers on a" in fencing.hold(gang, decision, contacts, 99, limits).reason
    assert fencing.hold(gang, decision, contacts, 130, limits) is None
