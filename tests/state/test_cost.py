"""What a snapshot is taken to cost, on clocks of the test's own."""

import pytest

from elastic_agent.runtime.state import cost as module


@pytest.mark.parametrize(
    ("waited_for_a_core", "counted"),
    [(0, 0), (0.05, 0.05), (5, 0.2)],
    ids=["an idle core", "a shared core", "a machine that is busy with other work"],
)
def test_the_copy_counts_only_as_far_as_it_takes_a_core_from_training(
    monkeypatch, waited_for_a_core, counted
):
    side_thread, delay = 7.0, 3.0
    monkeypatch.setattr(module.time, "thread_time", lambda: side_thread)
    monkeypatch.setattr(module.Cost, "_delay", lambda _: delay)
    cost = module.Cost()
    cost.held_up = 0.004
    with cost.of_copy():
        side_thread += 0.1
        delay += waited_for_a_core
    side_thread += 0.01  # The work after the copy holds the GIL, and so always counts.
    assert cost.total() == pytest.approx(0.004 + counted + 0.01 + module._ELSEWHERE)
