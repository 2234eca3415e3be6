"""The save that follows a worker's exit or a stop, and the save between two rounds."""

import asyncio
import errno
import math
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.errors import SaveError
from elastic_agent.runtime.snapshot_server.activity import Activity
from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.snapshot_server.saves import SaveOrder, Saves
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.threads import in_thread
from elastic_agent.workers.snapshot_child import outcome_of_save
from tests.checkpoints.faulty_disk import failing
from tests.snapshots.seats import version
from tests.support.cluster import until
from tests.support.simulated_ranks import Piece, saver_for, snapshot_of
from tests.support.training import checkpoints


@pytest.mark.parametrize("stop_grace", [math.inf, 1e18], ids=["never", "beyond any date"])
def test_the_last_save_accepts_an_unlimited_stop_grace(tmp_path, stop_grace):
    order = SaveOrder(str(tmp_path), 3, None, [], "run", 0, None, "session", 0, 1, False)
    with closing(Attachment()) as attachment:
        attachment.snapshot_server.prepare_saves(list(order))
        assert attachment.snapshot_server.save_last(True, stop_grace) is None


def a_snapshot(*_):
    return snapshot_of({"net": {"weight": Piece("net.weight", torch.ones(3))}})


class SlowSaves(Saves):
    """The saves of a job's only rank. Their writes stall until `may_write` is set."""

    def __init__(self, folder, in_memory):
        self.is_writing, self.may_write, self.reports = threading.Event(), threading.Event(), []
        order = SaveOrder(str(folder), 3, None, [], "run", 0, None, "session", 0, 1, False)
        buffers = SimpleNamespace(own=[], read=a_snapshot, versions=lambda *_, **__: in_memory)
        activity = Activity()
        activity.note_write = lambda: self.is_writing.set() or self.may_write.wait()
        report = lambda *message: self.reports.append(message)  # noqa: E731
        super().__init__(order, buffers, Memory([]), "series", 0, activity, report)

    def reported(self, kind):
        return [message[1] for message in self.reports if message[0] == kind]


def test_no_periodic_save_begins_during_the_last_save(tmp_path):
    saves = SlowSaves(tmp_path, in_memory=[version(10)])
    last = in_thread(partial(saves.save_last, False, None))
    saves.is_writing.wait()
    saves.begin(version(20))
    assert not saves.is_busy()
    saves.may_write.set()
    assert last.result() is None
    assert files.looks_whole(tmp_path / "step-000000010")


def test_the_last_save_waits_for_a_periodic_save_that_waits_for_an_earlier_one(tmp_path):
    saves = SlowSaves(tmp_path, in_memory=[version(20), version(21)])
    saves.begin(version(10))
    saves.is_writing.wait()
    in_thread(partial(saves.begin, version(20)))
    until(lambda: saves._began == 20, "the second save to wait")
    last = in_thread(partial(saves.save_last, False, None))
    until(lambda: saves._is_ending, "the last save to wait")
    saves.may_write.set()
    assert last.result() is None
    assert saves.reported("saved") == checkpoints(tmp_path) == [10, 20, 21]


def test_a_step_whose_data_file_has_been_removed_is_not_published(tmp_path):
    def remove_data():
        for path in tmp_path.glob("*/*.distcp"):
            path.unlink()

    saver = saver_for(tmp_path, None, 0, 1)
    saver.on_write = remove_data
    with pytest.raises(SaveError, match="step 1 is not saved"):
        saver.save("save", 1, a_snapshot())
    assert checkpoints(tmp_path) == []


def test_the_agent_is_warned_of_metadata_that_cannot_be_written(tmp_path):
    saves, full = SlowSaves(tmp_path, [version(10)]), OSError(errno.ENOSPC, "No space left")
    saves.may_write.set()
    with failing(tmp_path / "step-000000010", lambda _, path: ".draft" in path, full):
        assert saves.save_last(False, None) is None
    [warning] = saves.reported("warning")
    assert "cannot write torch's .metadata" in warning


@pytest.mark.parametrize(
    ("messages", "outcome", "warning"),
    [
        ([["published"], ["progress"], ["done", ""]], (True, ""), ""),
        ([["published"], ["warning", "disk full"], ["done", ""]], (True, ""), "disk full"),
        ([["published"], None], (True, ""), "is saved, but lacks torch's .metadata"),
        ([["published"], TimeoutError], (True, ""), "is saved, but lacks torch's .metadata"),
        ([["done", ""]], (False, ""), ""),
        ([["done", "disk full"]], (False, "disk full"), ""),
        ([None], (False, "the process that saves has ended (killed)"), ""),
        ([TimeoutError], (False, "the save has made no progress for 5 s"), ""),
    ],
)
def test_a_save_between_rounds_has_succeeded_once_it_is_published(
    messages, outcome, warning, caplog
):
    async def receive(_):
        if (message := messages.pop(0)) is TimeoutError:
            raise message
        return message

    child = SimpleNamespace(receive=receive, why_ended="killed")
    assert asyncio.run(outcome_of_save(child, 5)) == outcome
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
