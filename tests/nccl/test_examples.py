"""The examples run as the docs start them, on a machine with one GPU."""

import pytest

from tests.support.cluster import ROOT
from tests.support.gpus import GPU, STANDIN, on


@pytest.mark.parametrize(
    ("example", "seats", "workers"),
    [
        ("train.py", 1, 2),
        pytest.param("with_state.py", 2, 1, marks=pytest.mark.exhaustive),
        ("recoverable_fsdp.py", 2, 1),
    ],
)
@on(STANDIN, GPU)
def test_two_ranks_share_the_gpu(cluster, platform, example, seats, workers):
    cluster.env["CUDA_VISIBLE_DEVICES"] = "0"
    cluster.size, cluster.workers = seats, workers
    cluster.script = [ROOT / "examples" / example, "--steps", 3]
    cluster.policy(max_restarts=0, warm_start=False)
    agents = [cluster.start(f"node{seat}") for seat in range(seats)]
    assert [agent.wait() for agent in agents] == [0] * seats
    assert any("final weights" in agent.output for agent in agents)
