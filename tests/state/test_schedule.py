"""At which commits snapshots are taken, on a clock of the test's own."""

import threading
from concurrent import futures
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_agent.runtime.state.schedule import Faults, Plan, Schedule
from elastic_agent.runtime.threads import in_thread
from tests.support.seeded import seeded

ALWAYS = Faults(10**9)  # With so many, snapshots take all of `overhead`.


def snapshots(costs, *, steps=2000, pace=0.1, transfer=1, stride=1, **options):
    """Ranks whose snapshots cost `costs(number)`, and are complete `transfer` commits later."""
    now, taken, complete_at = 0.0, [], None
    options = {"overhead": 0.02, "save_every": None, "only_to_save": False} | options
    options.setdefault("faults", ALWAYS)
    ranks = [Schedule(0, clock=lambda: now, **options) for _ in costs(0)]
    for commit in range(1, steps + 1):
        now += pace
        [is_due] = {rank.is_due(commit * stride) for rank in ranks}
        if is_due:
            assert complete_at is None, "it would wait for the transfer"
            for rank in ranks:
                rank.taken()
            cost, complete_at = costs(len(taken)), commit + transfer
            now += max(cost)
            taken.append(commit * stride)
        if commit == complete_at or (not taken and commit == 1):
            own = cost if taken else [None] * len(ranks)
            proposals = [rank.propose(one) for rank, one in zip(ranks, own, strict=True)]
            for rank in ranks:
                rank.agree(Plan(*map(max, zip(*proposals, strict=True))))
            complete_at = None
    return taken


@seeded
@given(
    costs=st.lists(st.floats(0.01, 0.2), min_size=1, max_size=3),
    overhead=st.floats(0.02, 0.1),
    transfer=st.integers(0, 40),
)
def test_they_are_as_frequent_as_the_slowest_rank_and_the_transfer_allow(costs, overhead, transfer):
    taken = snapshots(lambda _: costs, steps=1000, overhead=overhead, transfer=transfer)
    interval = taken[-1] - taken[-2]
    assert max(costs) / (0.1 * interval + max(costs)) <= overhead * 1.01
    assert interval <= max(max(costs) / overhead / 0.1, transfer) + 1.01


def share_of_time(cost, steps, **options):
    taken = snapshots(lambda _: [cost], steps=steps, **options)
    return cost / (0.1 * (taken[-1] - taken[-2]) + cost)


@pytest.mark.parametrize(
    ("overhead", "faults", "share"),
    [
        (0.02, Faults(), 0.002),
        (0.5, Faults(), 0.002),
        (0.001, Faults(), 0.001),
        (0.02, Faults(5, 5 * 86400), 0.002),
        (0.02, Faults(1000, 1000 * 800), 0.005),  # Young's interval is 8 s.
        (0.02, Faults(1000, 1000 * 5), 0.02),
    ],
)
def test_they_take_more_than_the_usual_share_only_if_faults_pay_for_it(overhead, faults, share):
    assert 0.95 * share < share_of_time(0.04, 3000, overhead=overhead, faults=faults) <= share


def test_a_burst_of_faults_counts_for_less_as_the_job_trains_on():
    early, late = (share_of_time(0.04, steps, faults=Faults(3, 30)) for steps in (300, 200_000))
    assert early > 0.02 * 0.95 and late <= 0.002


def test_one_long_pause_does_not_put_the_next_snapshot_far_off():
    taken = snapshots(lambda number: [30 if number == 9 else 0.04])
    assert max(b - a for a, b in pairwise(taken)) <= 21


def test_costly_first_snapshots_do_not_leave_the_first_minutes_without_any():
    taken = snapshots(lambda number: [0.1 if number < 3 else 0.005], faults=Faults())
    assert max(b - a for a, b in pairwise(taken)) <= 80  # At 0.2%, a cost of 0.1 s would be 500.


@pytest.mark.parametrize("transfer", [0, 5])
def test_one_is_taken_at_each_step_that_is_to_be_saved(transfer):
    taken = snapshots(lambda _: [0.04], transfer=transfer, save_every=70)
    assert set(range(70, 2000, 70)) < set(taken)


def test_a_step_that_is_never_committed_is_saved_at_the_commit_after_it():
    taken = snapshots(lambda _: [0.04], steps=100, stride=3, save_every=100, only_to_save=True)
    assert [step for step in taken if step > 3] == [102, 201, 300]


def test_the_first_step_after_a_restart_is_not_lost_to_the_next_fault():
    schedule = Schedule(70, overhead=0.02, save_every=None, only_to_save=False, faults=Faults())
    schedule.taken()
    schedule.agree(schedule.propose(None))
    assert schedule.is_due(71)


def test_only_a_save_gets_one_until_the_step_that_raised_has_passed():
    taken = snapshots(lambda _: [0.001], steps=60, quiet_until=50, save_every=40)
    assert taken[:2] == [40, 51]


def test_a_rank_that_is_ahead_does_not_pass_its_proposal_before_the_plan_is_known():
    schedule = Schedule(0, overhead=0.02, save_every=None, only_to_save=False, faults=ALWAYS)
    schedule.taken()
    plan, has_begun = schedule.propose(None), threading.Event()
    is_due = in_thread(lambda: has_begun.set() or schedule.is_due(1))
    has_begun.wait()
    assert not futures.wait([is_due], 0.1).done
    schedule.agree(plan)
    assert is_due.result()
