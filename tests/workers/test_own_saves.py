"""After a fault, a stop waits for a script that is writing a checkpoint, and for nothing else."""

import signal
import time
from pathlib import Path

import pytest

from elastic_agent.workers import own_saves, worker_set
from tests.support.launcher import PATIENCE, announced

DEAF = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
WRITE = """
def write(name, times, data=b"x" * 1000, pause=0.02):
    with open(name, "wb", buffering=0) as file:
        for _ in range(times):
            file.write(data)
            announce()
            time.sleep(pause)
"""
SAVE = "write('weights', 15); write('optimizer', 15); os.rename('optimizer', 'saved')"


def stop_after_a_fault(running, grace=0.1, save_grace=PATIENCE / 2):
    announced("worker0")
    began, running.running = time.monotonic(), False
    stopping = running.workers.stop(signal.SIGTERM, grace, save_grace=save_grace)
    assert running.submit(stopping).result(PATIENCE)
    return time.monotonic() - began


@pytest.fixture(autouse=True)
def short_wait_after_a_save(monkeypatch):
    monkeypatch.setattr(worker_set, "AFTER_SIGNAL", own_saves.Pauses(5, 0.3))


@pytest.mark.parametrize(
    "script",
    [f"{SAVE}; idle()", f"if os.fork() == 0: {SAVE}\nidle()"],
    ids=["in the worker", "in a child"],
)
def test_the_signal_waits_for_a_save_of_several_files(job, script):
    running = job(WRITE + script).start()
    stop_after_a_fault(running)
    assert Path("saved").stat().st_size == 15_000
    assert running.ending().signal == signal.SIGTERM


def test_the_kill_waits_for_a_save_that_the_signal_has_begun(job):
    script = f"def save(*_): {SAVE}\nsignal.signal(signal.SIGTERM, save); announce(); idle()"
    running = job(WRITE + script).start()
    assert stop_after_a_fault(running, grace=0.3) < PATIENCE / 2
    assert Path("saved").stat().st_size == 15_000
    assert running.ending().signal == signal.SIGKILL


@pytest.mark.parametrize(
    "script",
    [
        "write('metrics', 10**6, b'loss 0.5\\n')",
        "write('events.out.tfevents.1', 10**6, bytes(9))",
        "open('model.pt', 'wb').close(); file = open('model.pt', 'rb'); announce(); idle()",
        "file = open('cache', 'wb'); os.utime('cache', (0, 0)); announce(); idle()",
    ],
    ids=["a text log", "a tracker's log", "a file that is read", "a file that is not changed"],
)
def test_other_open_files_hold_up_nothing(job, caplog, script):
    caplog.set_level("INFO", "elastic_agent")
    stop_after_a_fault(job(WRITE + DEAF + script).start())
    assert "is writing a file" not in caplog.text


def test_a_save_that_never_ends_is_cut_short(job, caplog):
    caplog.set_level("INFO", "elastic_agent")
    running = job(f"{WRITE}{DEAF}write('weights', 10**6)").start()
    assert stop_after_a_fault(running, save_grace=0.5) >= 0.5
    assert "rank 0 is writing a file" in caplog.text
    assert running.ending().signal == signal.SIGKILL
