"""Ranks wait for each other in `commit` and `restore` with no collective pending."""

import pytest

from tests.support.observed import cause_of, history

SCRIPT = """
import os, signal, sys, time
from datetime import timedelta
import torch, torch.distributed as dist
import elastic_agent

RANK = int(os.environ["RANK"])

class Counter:
    def state_dict(self):
        if (RANK, os.environ["TORCHELASTIC_RESTART_COUNT"], step) == (1, "0", int(sys.argv[1])):
            os.kill(os.getpid(), signal.SIGSTOP)
        return {}
    def load_state_dict(self, state):
        pass

@elastic_agent.recoverable
def train(state):
    global step
    step = 0
    dist.init_process_group("gloo")
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
    for step in range(state.restore(counter=Counter()) + 1, 6):
        state.commit(step)  # as between the steps of an accumulation, which have no collective
    if RANK == 0:
        time.sleep(float(sys.argv[2]))

train()
"""


def run(cluster, *, freezes_at=-1, last_work=0):
    cluster.size, cluster.workers = 1, 3
    cluster.script = [cluster.write("train.py", SCRIPT), freezes_at, last_work]
    cluster.policy(warm_start=False)
    assert cluster.start("a").wait() == 0
    rounds = history(cluster)["rounds"]
    return [(entry["cause"]["kind"], entry["cause"]["rank"]) for entry in rounds[:-1]]


@pytest.mark.parametrize(
    "step", [pytest.param(0, marks=pytest.mark.long), 3], ids=["restore", "commit"]
)
def test_a_rank_that_freezes_there_is_a_hang_at_the_groups_timeout(cluster, step):
    assert run(cluster, freezes_at=step) == [("hang", 1)]


def test_a_rank_may_take_longer_than_that_over_its_own_work_after_the_last_commit(cluster):
    assert run(cluster, last_work=7) == []


RAISES = """
import os, torch, torch.distributed as dist, elastic_agent

dist.init_process_group("gloo")
with elastic_agent.State("ckpt") as state:
    for step in range(state.restore(net=torch.nn.Linear(1, 1)), 40):
        if (step, dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (20, 1, "0"):
            raise RuntimeError("once")
        dist.barrier()
        state.commit(step + 1)
"""


def test_closing_does_not_hide_one_ranks_error(cluster):
    cluster.size, cluster.workers, cluster.script = 1, 2, [cluster.write("train.py", RAISES)]
    cluster.policy(warm_start=False)
    agent = cluster.start("a")
    cause = cause_of(cluster, 1, "rank", "node", "exit_code", "error")
    assert cause == (1, "a", 1, "RuntimeError: once")
    assert agent.wait() == 0
    assert (cluster.folder / "ckpt" / "step-000000040").is_dir()
