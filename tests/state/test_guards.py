"""Training never goes on in silence after its snapshots have stopped."""

import contextlib
import re
import subprocess
import sys

import pytest
import torch.distributed as dist

from elastic_agent import State
from elastic_agent.runtime.errors import SnapshotsStopped
from elastic_agent.runtime.state.guards import OVERDUE_AFTER, Lockstep, SnapshotWatchdog
from elastic_agent.runtime.store_collectives import StoreCollectives
from tests.support.training import checkpoints


class FailsOnce:
    has_failed = False

    def state_dict(self):
        if not self.has_failed:
            self.has_failed = True
            raise MemoryError("for a moment")
        return {}

    def load_state_dict(self, state):
        pass


def test_a_script_that_swallows_a_failed_snapshot_cannot_train_on(tmp_path):
    with State(tmp_path, save_every=2) as state:
        state.restore(obj=FailsOnce())
        with pytest.raises(SnapshotsStopped, match="for a moment"):
            for step in range(1, 5):
                with contextlib.suppress(Exception):
                    state.commit(step)
        assert step == 3


@pytest.mark.parametrize("step", [5, None])
def test_nor_can_one_that_swallows_every_refusal_of_its_step(step):
    with State() as state:
        state.commit(state.restore() + 5)
        with pytest.raises(SnapshotsStopped, match=r"Give .*the number of completed steps"):
            for _ in range(100):
                with contextlib.suppress(Exception):
                    state.commit(step)


def test_refusals_between_good_commits_do_no_harm(tmp_path):
    with State(tmp_path) as state:
        for step in range(state.restore(), 100):
            with contextlib.suppress(ValueError):
                state.commit(step // 2)
    assert checkpoints(tmp_path) == [49]


def test_saves_on_a_cpu_outlive_the_process_group(tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with State(tmp_path, save_every=1, overhead=None) as state:
        try:
            state.restore()
        finally:
            dist.destroy_process_group()
        for step in (1, 2, 3):
            state.commit(step)
    assert checkpoints(tmp_path) == [1, 2, 3]


@pytest.fixture
def ranks():
    store = dist.HashStore()
    return [Lockstep(StoreCollectives(store, "", rank, 2)) for rank in (0, 1)]


def test_ranks_that_commit_other_steps_are_named(ranks):
    assert [rank.check_snapshot(1, 10) for rank in ranks] == [True, False]
    ranks[1].check_snapshot(2, 21)
    with pytest.raises(ValueError, match=r"rank 0 has committed step 20 where rank 1 has .* 21"):
        ranks[0].check_snapshot(2, 20)


def test_a_rank_that_commits_after_another_has_ended_is_named(ranks):
    ranks[1].check_end(0, 7, saves=True, may_raise=True)
    with pytest.raises(ValueError, match="rank 1 has ended at step 7"):
        ranks[0].check_snapshot(1, 10)


@pytest.mark.parametrize("last", [7, 8])
def test_ranks_that_end_at_other_steps_say_that_the_last_save_falls_short(ranks, capsys, last):
    for rank, step in zip(ranks, (7, last), strict=True):
        rank.check_end(0, step, saves=True, may_raise=True)
    assert ("last checkpoint is of an earlier step" in capsys.readouterr().err) == (last != 7)


def test_a_snapshot_that_stays_incomplete_is_named_once(capsys):
    now = 0
    watchdog = SnapshotWatchdog(lambda: now)
    watchdog.note_under_way(10)
    watchdog.note_complete()
    now += 2 * OVERDUE_AFTER
    watchdog.check()
    watchdog.note_under_way(20)
    watchdog.check()
    assert not capsys.readouterr().err
    now += 2 * OVERDUE_AFTER
    watchdog.check(), watchdog.check()
    assert capsys.readouterr().err.count("the snapshot of step 20 is not complete") == 1


def test_after_a_failure_of_nccl_the_agent_has_time_to_end_the_round_first():
    now = 0
    watchdog = SnapshotWatchdog(lambda: now)
    watchdog.note_nccl_failure(10)
    watchdog.check()
    now += OVERDUE_AFTER
    watchdog.note_nccl_failure(11)
    with pytest.raises(SnapshotsStopped, match="NCCL had failed by step 10"):
        watchdog.check()


MISTAKEN = """
import sys, time, torch.distributed as dist, elastic_agent

dist.init_process_group("gloo")
rank = dist.get_rank()
with elastic_agent.State("ckpt") as state:
    for step in range(state.restore(), 40):
        dist.barrier()
        time.sleep(0.02)
        exec(sys.argv[1])
"""
EXHAUSTIVE = [pytest.mark.long, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("commit", "error"),
    [
        ("rank or state.commit(step + 1)", "rank 1 has ended at step 0"),
        pytest.param("state.commit(step + 1 + rank)", "where rank . has", marks=EXHAUSTIVE),
    ],
    ids=["on one rank", "other steps"],
)
def test_a_job_whose_ranks_do_not_commit_alike_fails_by_name(cluster, commit, error):
    cluster.size, cluster.workers = 1, 2
    cluster.script = [cluster.write("train.py", MISTAKEN), commit]
    cluster.policy(warm_start=False, max_restarts=0)
    agent = cluster.start("a")
    assert agent.wait() == 1
    assert re.search(error, cluster.status()["reason"])


INTERRUPTED = """
import sys, torch, elastic_agent

seen = {"steps": 0, "large": torch.zeros(10**7)}
with elastic_agent.State(sys.argv[1], save_every=5) as state:
    for step in range(state.restore(seen=seen), 9):
        seen["steps"] += 1
        if step == 5:
            raise KeyboardInterrupt
        state.commit(step + 1)
"""


@pytest.mark.long
@pytest.mark.exhaustive
def test_ctrl_c_without_an_agent_saves_the_newest_snapshot_and_no_half_step(tmp_path):
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, tmp_path]).returncode
    with State(tmp_path) as state:
        assert state.restore(seen=(seen := {})) == seen["steps"] == 5
