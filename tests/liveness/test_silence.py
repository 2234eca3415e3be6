"""Frozen nodes, frozen agents and zombies."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.support.cluster import until
from tests.support.observed import until_registered
from tests.support.processes import is_dead


@pytest.mark.parametrize("frozen", ["a", "b"], ids=["the arbiter", "another"])
def test_a_frozen_node_is_replaced_and_thaws_into_a_spare(cluster, frozen):
    cluster.has_zombies = True
    cluster.policy(timeouts={"node_lost": 4})
    cluster.start_in_order("a", "b", "c")
    zombie = psutil.Process(cluster.round(1)["ab".index(frozen)].pid)
    family = cluster.on(frozen).family()
    cluster.on(frozen).signal_node(signal.SIGSTOP)
    assert cluster.nodes(2) == ["c" if node == frozen else node for node in "ab"]

    for process in family[1:]:  # Its workers go even before their agent runs again.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    until(lambda: is_dead(zombie))
    cluster.on(frozen).signal(signal.SIGCONT)
    until(lambda: [spare["node"] for spare in cluster.status()["spares"]] == [frozen])
    cluster.finish(*cluster.agents)
    assert cluster.status()["restarts"] == 1


def test_the_workers_of_a_frozen_agent_are_gone_before_the_next_round(cluster):
    cluster.policy(timeouts={"node_lost": 4})
    _, b, _ = cluster.start_in_order("a", "b", "c")
    cluster.round(1)
    b.signal(signal.SIGSTOP)
    assert cluster.nodes(2) == ["a", "c"]  # The fixture checks that the rounds did not overlap.


def test_a_frozen_arbiter_holds_nothing_up_whatever_node_lost_is(cluster):
    cluster.policy(timeouts={"node_lost": "1h"})
    cluster.start("spare", "--node-rank", 2)
    until_registered(cluster, "spare")
    until(lambda: cluster.status()["arbiter"] == "spare")
    for seat, node in enumerate("ab"):
        cluster.start(node, "--node-rank", seat)
    first = cluster.round(1)
    cluster.on("spare").signal(signal.SIGSTOP)
    os.kill(first[0].pid, signal.SIGKILL)
    assert cluster.nodes(2) == ["a", "b"]


@pytest.mark.parametrize("source", ["policy", "flag"])
def test_with_a_node_lost_that_is_too_short_the_job_runs_and_says_so(cluster, source):
    if source == "policy":
        cluster.policy(timeouts={"node_lost": "1ms"})
    else:
        cluster.flags = ["--rdzv-conf", "keep_alive_interval=0.001,keep_alive_max_attempt=1"]
    agents = cluster.start_in_order("a", "b")
    cluster.round(1)
    cluster.finish(*agents)
    assert [agent.output.count("is 0.001 s, in which a healthy") for agent in agents] == [1, 1]
