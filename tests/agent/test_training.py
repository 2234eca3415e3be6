"""The main story, with the example that users see: faults do not change the weights."""

import random

import pytest

from tests.support.cluster import TRAIN, until
from tests.support.gpus import GLOO, GPU, STANDIN, long, on
from tests.support.observed import history, until_warm


def weights(cluster):
    assert {agent.wait() for agent in cluster.agents if agent.is_running} == {0}
    [line] = {
        line for a in cluster.agents for line in a.output.splitlines() if "final weights" in line
    }
    return line


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@on(long(GLOO), STANDIN, GPU)
def test_twenty_kills_are_twenty_restarts_and_the_weights_are_the_same(cluster, platform):
    chance = random.Random(2)
    cluster.workers = 2
    cluster.policy(max_restarts=20, placement={"reuse_after": 0})
    steps = ["--steps", 400, "--save-every", 5]
    cluster.script = [TRAIN, *steps, "--checkpoint-dir", "disturbed", "--pause", 0.1]
    cluster.start_in_order("n0", "n1", "n2")

    def said(text):
        return sum(agent.output.count(text) for agent in cluster.agents)

    kinds = chance.sample(["node"] * 3 + ["worker"] * 17, 20)
    for number, kind in enumerate(kinds, start=1):
        until(lambda: said(f"4 ranks on {platform}") == number, f"round {number}")  # noqa: B023
        saves = said("saved")
        if chance.random() < 0.5 or number == 1:
            until(lambda: said("saved") > saves)  # noqa: B023
        if number == 1:
            until_warm(cluster)
            until_warm(cluster, "spares")
        agent = cluster.on(chance.choice(cluster.status()["seats"])["node"])
        if kind == "node":
            agent.kill_node()
            cluster.start(f"n{number + 2}")
        else:
            workers = [p for p in agent.family()[1:] if not p.name().startswith("resilient-")]
            chance.choice(workers).kill()
    disturbed = weights(cluster)
    assert cluster.status()["restarts"] == 20
    last_restart = history(cluster)["rounds"][-2]
    assert list(last_restart["phases"]) == ["notice", "stop", "seat", "start", "first_collective"]

    cluster.agents.clear()
    cluster.job_id += "-calm"
    cluster.policy(warm_start=False)
    cluster.script = [TRAIN, *steps, "--checkpoint-dir", "calm"]
    cluster.start("a"), cluster.start("b")
    assert weights(cluster) == disturbed
