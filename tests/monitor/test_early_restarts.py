"""`timeouts.hang: auto` with real processes and no policy. The simulation has the other cases."""

import re
from pathlib import Path

import pytest

from tests.support.gpus import GLOO, STANDIN, exhaustive, long, on
from tests.support.observed import client, ended_round, events, history, until_event

PAUSING = Path(__file__).parents[1] / "support" / "pausing.py"


def start(cluster, platform, *arguments, nodes="ab"):
    backend = "gloo" if platform == "gloo" else "nccl"
    cluster.script = [PAUSING, *arguments, "--backend", backend]
    return cluster.start_in_order(*nodes)


def finish(cluster, agents):
    """Check that the job has the right result at no charge. Return the causes of its restarts."""
    assert [agent.wait() for agent in agents] == [0] * len(agents)
    assert [entry.is_right for entry in cluster.journal("ended")] == [True, True]
    assert cluster.status()["budget_used"] == 0
    return [entry["cause"] for entry in history(cluster)["rounds"][:-1]]


def blamed(causes):
    return [(cause["kind"], cause["node"], cause["error"]) for cause in causes]


@on(long(GLOO), exhaustive(STANDIN))
def test_a_stopped_rank_of_a_plain_script_is_replaced(cluster, platform):
    causes = finish(cluster, start(cluster, platform, "stop"))
    assert blamed(causes) == [("hang", "b", "its process was stopped")]


@on(exhaustive(long(GLOO)), STANDIN)
def test_a_silent_link_ends_a_plain_scripts_round(cluster, platform):
    causes = finish(cluster, start(cluster, platform, "link"))
    [(kind, _, _)] = blamed(causes)
    assert kind == "hang"
    cluster.on("a").says("all ranks waited in a collective, and no data moved for 30 s")


@on(long(GLOO), exhaustive(STANDIN))
def test_a_sleeping_rank_of_a_script_with_a_state_is_restarted(cluster, platform):
    causes = finish(cluster, start(cluster, platform, "sleep", "--state"))
    assert blamed(causes) == [("hang", "b", "the others waited for it in a collective")]
    assert "in hang" in causes[0]["detail"]


@on(STANDIN)
def test_a_stuck_gpu_ends_a_plain_scripts_round(cluster, platform):
    [(_, node, _)] = blamed(finish(cluster, start(cluster, platform, "stall")))
    assert node == "b"
    cluster.on("a").says("a GPU was stuck for 30 s")


@on(exhaustive(GLOO))
def test_a_rank_that_holds_the_gil_and_does_nothing_is_idle(cluster, platform):
    [(_, node, error)] = blamed(finish(cluster, start(cluster, platform, "gil", "--state")))
    assert node == "b" and "held the GIL" in error


@pytest.mark.long
def test_a_stopped_keeper_that_hides_its_workers_exit_ends_the_round(cluster):
    cluster.script = [cluster.write("hide.py", HIDES_ITS_EXIT)]
    cluster.size = 1
    assert cluster.start("a").wait() == 0
    [first, _] = history(cluster)["rounds"]
    assert blamed([first["cause"]]) == [("hang", "a", "its keeper was stopped")]
    assert not cluster.status()["excluded"]


HIDES_ITS_EXIT = """
import os, signal, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(1)
    os.kill(os.getppid(), signal.SIGSTOP)
    os._exit(1)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "work", ["compile", pytest.param("download", marks=pytest.mark.exhaustive)]
)
def test_a_rank_that_waits_for_its_childs_work_is_left_alone(cluster, work):
    assert finish(cluster, start(cluster, "gloo", work, "--state")) == []
    assert "stalled" not in [event["type"] for event in events(cluster)]


@pytest.mark.long
def test_an_idle_pause_without_snapshots_is_reported_early_and_remembered(cluster):
    agents = start(cluster, "gloo", "idle", "--seconds", 35)
    assert "no recent snapshot" in until_event(cluster, "stalled", 1)["message"]
    limit = client(cluster).status()["hang_limit"]
    assert (limit["seconds"], limit["idle_seconds"]) == (30, None)
    assert re.search("hang limit: 30 s .* no snapshots", cluster.resilient("status")[1])
    agents[1].says("rank 1 is outside:(.|\n)*in pause")
    assert finish(cluster, agents) == []


@pytest.mark.long
def test_a_wrong_guess_is_not_repeated_and_leaves_no_node_blamed(cluster):
    """The second round starts from a fork server, and its stack must count as the same place."""
    agents = start(cluster, "gloo", "idle", "--state", "--seconds", 35)
    ended_round(cluster, 1)
    assert cluster.status()["suspects"] == ["b"]
    assert "same place as round 1" in until_event(cluster, "stalled", 2)["message"]
    assert len(finish(cluster, agents)) == 1
    status = cluster.status()
    assert (status["suspects"], status["hang_limit"]["known_pauses"]) == ([], 1)
