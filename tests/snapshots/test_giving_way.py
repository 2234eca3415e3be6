"""Background work on a machine that is busy or idle, on a clock of the test's own."""

import pytest

from elastic_agent.runtime.snapshots import giving_way as module


class Machine:
    """Two cores, which are taken until `busy_until`."""

    def __init__(self, busy_until):
        self.busy_until, self.worked, self.paused = busy_until, 0.0, 0.0

    def thread_time(self):
        return self.worked

    def sleep(self, seconds):
        self.paused += seconds

    def runnable_threads(self):
        return 3 if self.worked + self.paused < self.busy_until else 2


@pytest.mark.parametrize(
    ("busy_until", "paused"), [(0, 0), (0.05, 0.05), (float("inf"), 0.2)], ids=str
)
def test_a_second_of_work_pauses_only_while_no_core_is_free_and_is_never_starved(
    monkeypatch, busy_until, paused
):
    machine, done = Machine(busy_until), []
    monkeypatch.setattr(module, "time", machine)
    monkeypatch.setattr(module, "_runnable_threads", machine.runnable_threads)
    monkeypatch.setattr(module.os, "cpu_count", lambda: 2)
    for piece in module.giving_way(range(1000)):
        machine.worked += 0.001
        done.append(piece)
    assert done == list(range(1000))
    assert machine.paused == pytest.approx(paused, abs=0.02)


def test_the_kernel_counts_the_thread_that_asks():
    assert module._runnable_threads() >= 1
