"""When the workers count as training, from what their probes say."""

import pytest

from elastic_agent.monitor.readings import Reading
from elastic_agent.monitor.work import WorkLog


def reading(collectives=0, **details):
    details = {"has_joined": True, "state": "outside"} | details
    return Reading(rank=0, progress=None, counts={"0": collectives}, **details)


STARTING = reading(has_joined=False, is_starting=True)


def work_of(moments, until):
    """The script makes a collective at each of `moments`, and is looked at every second."""
    log = WorkLog()
    for age in range(1, until + 1):
        log.add([reading(sum(moment <= age for moment in moments))], 0, age)
    return log.work


@pytest.mark.parametrize(
    ("moments", "until", "began", "halted"),
    [
        pytest.param([], 100, None, None, id="it waits for its peers"),
        pytest.param(range(5, 101), 100, 5, None, id="it trains"),
        pytest.param([5, 60, *range(90, 201)], 200, 90, None, id="it loads and compiles first"),
        pytest.param(range(5, 40), 100, 5, 39, id="it hangs"),
        pytest.param([*range(5, 40), 100], 100, 5, 39, id="a collective times out"),
        pytest.param([5, 100], 100, 5, 5, id="the first times out"),
        pytest.param([5, 6, 100], 100, 5, 6, id="the second times out"),
        pytest.param([5, 6, 7, 100], 100, 5, 7, id="one of the first times out"),
        pytest.param([*range(5, 40), 99, 100], 100, 5, None, id="it goes on after a pause"),
        pytest.param(range(30, 600, 30), 595, 30, None, id="its steps are slow"),
        pytest.param(range(30, 600, 30), 700, 30, 570, id="it hangs between slow steps"),
    ],
)
def test_training_lasts_from_the_first_to_the_last_regular_progress(moments, until, began, halted):
    work = work_of(moments, until)
    assert (work.began, work.halted) == (began, halted)


@pytest.mark.parametrize(("collectives", "halted"), [(20, 20), (2, None)])
def test_workers_that_finish_have_trained_until_their_last_step_if_they_show_steps(
    collectives, halted
):
    log = WorkLog()
    for age in range(1, 100):
        log.add([reading(min(age, collectives))], 0, age)
    assert log.finished.halted == halted


def test_a_process_group_that_is_destroyed_makes_no_progress():
    log = WorkLog()
    for age, collectives in [*((n, n) for n in range(1, 20)), (80, 20), (81, 0)]:
        log.add([reading(collectives)], 0, age)
    assert log.work.halted == 19


def test_a_survivor_has_not_begun_for_what_it_did_in_the_last_round():
    log = WorkLog()
    for age, beats in enumerate([500, 500, 501, 502], start=1):
        log.add([reading(beats=beats)], 0, age / 2)
    assert log.work.began == 1.5


def test_a_blind_probe_shows_no_hang():
    log = WorkLog()
    for age in range(1, 100):
        log.add([reading(min(age, 10), blind="no such name" if age > 10 else None)], 0, age)
    assert (log.work.began, log.work.halted) == (2, None)


@pytest.mark.parametrize(
    ("imports_until", "until", "expects_progress", "began"),
    [(10, 50, False, 10), (10, 50, True, None), (999, 50, False, None), (999, 400, False, 0)],
)
def test_a_script_that_never_shows_progress_trains_once_it_has_started(
    imports_until, until, expects_progress, began
):
    log = WorkLog(expects_progress=expects_progress)
    for age in range(1, until):
        log.add([reading(has_joined=False, is_starting=age < imports_until)], 0, age)
    assert (log.work.began, log.work.halted) == (began, None)


@pytest.mark.parametrize(
    ("steps", "redone_until", "furthest"),
    [
        ([101, 102], 0, 102),
        ([100, 101], 1, 101),
        ([98, 99], 2, 100),
        ([99, 100, 101, 1, 2], 2, 2),  # A second loop has begun.
    ],
)
def test_steps_up_to_an_earlier_rounds_last_are_done_again(steps, redone_until, furthest):
    log = WorkLog(100)
    for age, step in enumerate(steps, start=1):
        log.add([reading(age)], step, age)
    assert (log.work.redone_until, log.work.furthest_step) == (redone_until, furthest)


@pytest.mark.parametrize(
    ("seconds", "worked"),
    [
        ([STARTING] * 9, 0),
        ([reading(n) for n in (1, 1, 1, 2, 2, 3)], 0),  # It has only started.
        ([reading(1 + n // 10) for n in range(55)], 50),  # The last step has not ended.
        ([reading(n, is_starting=n <= 5) for n in range(1, 16)], 10),
        ([reading(has_joined=False)] * 9, 9),  # It has no torch.
    ],
)
def test_only_training_counts_for_the_restart_policy(seconds, worked):
    log = WorkLog()
    for age, one in enumerate([STARTING, *seconds]):
        log.add([one], 0, age)
    assert log.seconds == worked
