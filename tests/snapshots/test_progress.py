"""How stalled snapshots, frozen servers and stuck saves are noticed."""

import asyncio
import contextlib
import threading
import time
from dataclasses import replace

import psutil
import pytest

from elastic_agent.runtime.snapshot_server.activity import Activity
from elastic_agent.runtime.threads import in_thread
from elastic_agent.workers import snapshot_server
from elastic_agent.workers.state_log import StateLog
from rendezvous.settings import Settings
from tests.support.launcher import ALONE


def log_with_snapshots_every(seconds):
    log = StateLog()
    log.begin_round(1)
    for number in range(3):
        log.note_snapshot(10 * number, number * seconds)
    return log


@pytest.mark.parametrize(
    ("every", "committed", "pause", "stall"),
    [
        (1, 500, 59, ""),
        (1, 500, 61, "last commit is step 500"),
        (100, 500, 900, ""),
        (100, 500, 1100, "last commit is step 500"),
        (1, 20, 590, ""),
        (1, 20, 610, "has not committed a step since"),
    ],
)
def test_training_without_snapshots_is_named(every, committed, pause, stall):
    log = log_with_snapshots_every(every)
    log.check_for_stall(committed, collectives=1, now=2 * every + pause)
    assert stall in log.progress.stall
    assert bool(stall) == bool(log.progress.stall)
    log.note_snapshot(600, 2 * every + pause)
    assert not log.progress.stall


def test_a_job_that_does_not_train_is_not_said_to_miss_snapshots():
    log = log_with_snapshots_every(1)
    for now in (3, 10_000):
        log.check_for_stall(25, collectives=7, now=now)
    assert not log.progress.stall


@pytest.mark.parametrize("work", ["computes", "writes", "waits"])
def test_only_a_save_that_computes_or_writes_makes_progress(work):
    activity, has_progressed, is_over = Activity(), threading.Event(), threading.Event()
    in_thread(lambda: activity.watch(has_progressed.set, is_over))
    deadline = time.monotonic() + (1.2 if work == "waits" else 60)
    with activity.of_this_thread():
        while time.monotonic() < deadline and not has_progressed.is_set():
            if work != "computes":
                time.sleep(0.2)
            if work == "writes":
                activity.note_write()
    is_over.set()
    assert has_progressed.is_set() == (work != "waits")


def test_a_frozen_server_is_killed_and_another_serves_the_snapshots(monkeypatch):
    async def new_server(known=None):
        while True:
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if child.name() == "resilient-hold" and child != known:
                        return child
            await asyncio.sleep(0.05)

    async def main():
        process = snapshot_server.SnapshotServerProcess(1, Settings("job"))
        process.begin_round(replace(ALONE, reached=1))
        frozen = await new_server()
        monkeypatch.setattr(snapshot_server, "FROZEN_AFTER", 2)
        await asyncio.sleep(1.5)  # The next heartbeat begins a wait with that limit.
        frozen.suspend()
        await new_server(known=frozen)
        assert not frozen.is_running()
        await process.close()

    asyncio.run(main())
