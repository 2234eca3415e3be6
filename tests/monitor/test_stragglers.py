"""Slow ranks in an unchanged script. The simulation has what is decided about them."""

import pytest

from elastic_agent import JobClient
from elastic_agent.cli.dashboard.metrics import exposition, families
from elastic_agent.monitor.pace import PaceMeter
from elastic_agent.monitor.readings import Reading
from tests.support.cluster import UNEVEN, until
from tests.support.gpus import GPU, STANDIN, on
from tests.support.observed import until_registered


@pytest.mark.long
def test_a_slow_node_is_named_everywhere_and_its_seat_moves_to_a_spare(cluster):
    cluster.script = [UNEVEN, "sleeps", "b", 3]
    cluster.policy(stragglers={"action": "replace", "window": 4}, max_restarts=0, warm_start=False)
    cluster.start_in_order("a", "b")
    until(lambda: cluster.status()["stragglers"], "a straggler")
    client = JobClient(cluster.endpoint, cluster.job_id)
    status, history = client.status(), client.history()
    assert status["stragglers"] == [{"node": "b", "rank": 1}]
    assert [e["node"] for e in history["events"] if e["type"] == "straggler"] == ["b"]
    assert "stragglers:\n  b  rank 1" in cluster.resilient("status")[1]
    assert b'node="b",rank="1"} 1.0' in exposition([families(status, history)])

    cluster.start("c")
    until(lambda: [seat["node"] for seat in cluster.status()["seats"]] == ["a", "c"], "the move")
    assert cluster.status()["budget_used"] == 0
    assert (cluster.status()["stragglers"], cluster.status()["excluded"]) == ([], [])


@pytest.mark.both_backends
@on(STANDIN, GPU)
def test_a_slow_gpu_is_named_although_every_cpu_runs_ahead(cluster, platform, request):
    if "STANDIN_DIR" in cluster.env:
        request.getfixturevalue("standin").order("sleeps-0", "sleeps-1", "sleeps-2")
    cluster.size, cluster.workers, cluster.script = 1, 3, [UNEVEN, "nccl", 1, 3]
    cluster.policy(stragglers={"window": 10}, warm_start=False)
    cluster.start("a")
    until_registered(cluster, "a")
    assert until(lambda: cluster.status()["stragglers"]) == [{"node": "a", "rank": 1}]


def reading(rank=0, collectives=0, **details):
    return Reading(rank, None, bool(collectives), "outside", {"0": collectives}, **details)


def test_a_rank_that_makes_no_collectives_has_no_pace():
    meter = PaceMeter(window=100)
    paces = [
        meter.add([reading(0, 1), reading(1, 1 + t, is_held_up=t % 4 == 0)], t) for t in range(101)
    ]
    [pace] = filter(None, paces)
    assert (pace.window, pace.samples, pace.busy) == (0, 100, {1: 0.75})
