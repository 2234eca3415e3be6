"""Ranks wait for each other's transfers for as long as those make progress."""

import itertools
import threading
from concurrent.futures import Future
from datetime import timedelta

import pytest
import torch.distributed as dist

from elastic_agent.runtime.errors import HolderLostError, PeerLostError
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.state import transfers
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import done, in_thread

TIMEOUT = 1.0


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(transfers, "MEET_EVERY", 0.02)
    monkeypatch.setattr(transfers, "FIRST_NOTICE_AFTER", 0.5)
    monkeypatch.setattr(transfers, "STALL_MARGIN", -1.5 * TIMEOUT)
    store = dist.HashStore()
    ranks = [StoreCollectives(store, "session", rank, 2) for rank in range(2)]
    for rank in ranks:
        rank.timeout = timedelta(seconds=TIMEOUT)
    return ranks


def wait(rank, transfer, transferred=int):
    return in_thread(
        lambda: transfers.wait_for_transfers(rank, "topic", transfer, transferred, doing="fetching")
    )


def test_a_transfer_that_moves_may_outlast_the_timeout(ranks, capfd):
    slow, beats = Future(), worker_handle().transfer_beats
    threading.Timer(1.5 * TIMEOUT, slow.set_result, [None]).start()
    waits = [wait(ranks[0], done()), wait(ranks[1], slow, itertools.count().__next__)]
    waits[0].result()
    assert slow.done()
    waits[1].result()
    assert worker_handle().transfer_beats > beats
    assert "waiting for rank 1, which has been fetching for" in capfd.readouterr().err


def test_a_transfer_that_stands_still_is_no_progress_and_ends_the_wait(ranks):
    beats = worker_handle().transfer_beats
    waits = [wait(ranks[0], done()), wait(ranks[1], Future())]
    assert isinstance(waits[1].exception(), HolderLostError)
    assert isinstance(waits[0].exception(), dist.DistStoreError)
    assert worker_handle().transfer_beats == beats


def test_a_transfer_raises_its_own_error(ranks):
    (failed := Future()).set_exception(PeerLostError())
    assert isinstance(wait(ranks[1], failed).exception(), PeerLostError)
