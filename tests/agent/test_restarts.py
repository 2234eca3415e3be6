"""One incident is one restart of the whole gang, and the seats go where they should."""

import os
import signal

import psutil
import pytest

from tests.support.cluster import until
from tests.support.observed import (
    cause_of,
    registered_nodes,
    until_finished,
    until_registered,
    until_seats_filled,
    until_spare,
)
from tests.support.processes import is_dead, signal_all


def kill(worker):
    os.kill(worker.pid, signal.SIGKILL)


def test_a_killed_worker_stops_the_ranks_that_block_and_its_seat_moves_to_the_spare(cluster):
    cluster.workers = 2
    a, b, c = cluster.start_in_order("a", "b", "c")
    first = cluster.round(1)
    processes = [psutil.Process(worker.pid) for worker in first]
    kill(first[3])

    assert cluster.nodes(2) == ["a", "c"]
    assert all(map(is_dead, processes))
    assert cluster.round(2)[0].master != first[0].master
    for agent in (a, b, c):
        agent.says("rank 3 on b exited with SIGKILL. Restart 1 of 5: seat 1 moves to c")
    assert [spare["node"] for spare in cluster.status()["spares"]] == ["b"]
    cluster.finish(a, b, c)


def test_with_no_spare_the_seat_stays(cluster):
    cluster.start_in_order("a", "b")
    kill(cluster.round(1)[0])
    assert cluster.nodes(2) == ["a", "b"]
    cluster.finish()


def test_many_ranks_failing_at_once_are_one_restart(cluster):
    cluster.size, cluster.workers = 3, 2
    cluster.start_in_order("a", "b", "c")
    signal_all([psutil.Process(worker.pid) for worker in cluster.round(1)], signal.SIGKILL)
    cluster.round(2)
    cluster.finish()
    assert cluster.status()["restarts"] == 1


@pytest.mark.parametrize("lost", ["a", "b"])
def test_the_spare_takes_the_seat_of_any_killed_node_and_survivors_keep_theirs(cluster, lost):
    cluster.policy(timeouts={"node_lost": "1h"})  # So no lease has a part in this.
    cluster.start_in_order("a", "b", "c")
    cluster.round(1)
    cluster.on(lost).kill_node()
    assert cluster.nodes(2) == ["c" if node == lost else node for node in "ab"]
    assert cause_of(cluster, 1, "kind", "node") == ("node_lost", lost)
    assert cluster.status()["budget_used"] == 1
    cluster.finish()


def test_the_restart_count_is_the_jobs_on_every_rank_and_on_a_newcomer(cluster):
    cluster.start_in_order("a", "b")
    kill(cluster.round(1)[0])
    kill(cluster.round(2)[1])
    third = cluster.round(3)
    cluster.start("c")
    until_spare(cluster, "c")
    kill(third[0])
    assert cluster.nodes(4) == ["c", "b"]
    cluster.finish()
    assert len(cluster.journal("started")) == 8


def test_an_agent_that_is_told_to_stop_and_comes_back_never_closes_the_job(cluster):
    cluster.flags = ["--max-restarts", 0]
    cluster.policy(placement={"reuse_after": "0s"})
    a, _ = cluster.start_in_order("a", "b")
    cluster.round(1)
    a.signal(signal.SIGTERM)
    assert a.wait() == 143
    until_seats_filled(cluster, 1)

    cluster.start("a")
    assert cluster.nodes(2) == ["a", "b"]
    assert cluster.status()["budget_used"] == 0
    cluster.finish()


def test_a_lost_node_gets_its_seat_back_only_if_no_other_comes(cluster):
    cluster.policy(placement={"reuse_after": "20m"})
    _, b = cluster.start_in_order("a", "b")
    cluster.round(1)
    b.kill_node()
    until_seats_filled(cluster, 1)
    cluster.start("b")
    until(lambda: "a seat goes back to b only if" in cluster.status()["waiting_for"])
    cluster.start("c")
    assert cluster.nodes(2) == ["a", "c"]
    cluster.finish()


def test_spares_that_come_late_disturb_nothing_and_exit_0(cluster):
    cluster.start_in_order("a", "b", "c")
    cluster.round(1)
    for node in "de":
        cluster.start(node)
        until_spare(cluster, node)
    cluster.finish(*cluster.agents)
    assert len(cluster.journal("started")) == 2


def test_agents_get_the_seats_that_they_ask_for(cluster):
    cluster.size = 3
    for node, seat in (("a", 2), ("b", 0), ("c", 1)):
        cluster.start(node, "--node-rank", seat)
        until_registered(cluster, node)
    kill(cluster.round(1)[0])
    assert cluster.nodes(1) == cluster.nodes(2) == ["b", "c", "a"]
    cluster.finish()


def test_a_node_that_finished_early_waits_and_restarts_with_the_rest(cluster):
    a, b = cluster.start_in_order("a", "b")
    first = cluster.round(1)
    cluster.order(first[0], "sys.exit(0)")
    a.says("other seats' workers are still running, which has no time limit; waited")
    kill(first[1])
    assert cluster.nodes(2) == ["a", "b"]
    cluster.finish(a, b)


def test_a_recorded_finish_outlives_its_agent(cluster):
    a, b = cluster.start_in_order("a", "b")
    cluster.order(cluster.round(1)[1], "sys.exit(0)")
    until_finished(cluster, 1)
    b.kill_node()
    until(lambda: registered_nodes(cluster) == ["a"], "b's death to be noticed")
    cluster.finish(a)
    assert cluster.status()["restarts"] == 0


def test_workers_that_exit_0_when_told_to_stop_have_not_finished(cluster):
    cluster.opening("signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); note('ready')")
    a, b, c = cluster.start_in_order("a", "b", "c")
    until(lambda: len(cluster.journal("ready")) == 2)
    b.signal(signal.SIGTERM)
    assert b.wait() == 143
    assert cluster.nodes(2) == ["a", "c"]
    cluster.finish(a, c)


def test_a_script_that_always_fails_ends_every_agent_with_one_cause(cluster):
    cluster.flags = ["--max-restarts", 2]
    cluster.opening("wait_for('go')\nif RANK == 1: raise ValueError('bad config')")
    agents = cluster.start_in_order("a", "b", "c")
    cluster.write("go", "")
    assert [agent.wait() for agent in agents] == [1, 1, 1]
    verdicts = {agent.says("the job failed: .*")[0] for agent in agents}
    [verdict] = verdicts
    assert "round 3 ended: rank 1 on" in verdict
    assert "ValueError: bad config" in verdict
    assert "the budget of 2 restarts is spent" in verdict


def test_replacing_every_agent_in_turn_does_not_refill_the_budget(cluster):
    cluster.flags = ["--max-restarts", 2]
    agents = cluster.start_in_order("a", "b")
    for number, (old, new) in enumerate(zip(agents, "cd", strict=True)):
        kill(cluster.round(2 * number + 1)[0])
        cluster.round(2 * number + 2)
        old.signal(signal.SIGTERM)
        assert old.wait() == 143
        cluster.start(new)
    kill(cluster.round(5)[0])
    assert [cluster.on(node).wait() for node in "cd"] == [1, 1]


def test_a_gang_that_never_fills_says_so_and_fails_with_the_fix(cluster):
    cluster.policy(timeouts={"join": "8s"})
    a = cluster.start("a")
    assert a.wait() == 1
    a.says("1 of 2 seats filled; waited 5 s so far")
    a.says("Start at least 2 agents")
    assert cluster.journal("started") == []


def test_an_agent_holds_as_many_descriptors_after_any_round(cluster):
    """The seats go round, so that it is a spare after having had either."""
    cluster.policy(max_restarts="unlimited")
    _, _, c = cluster.start_in_order("a", "b", "c")
    as_a_spare = []
    for number in range(1, 31):
        kill(cluster.round(number)[number // 5 % 2])
        if "c" not in cluster.nodes(number + 1):
            c.says(f"round {number + 1}: this agent is a spare")
            as_a_spare.append(c.process.num_fds())
    # Connections to etcd come and go. The workers' store alone would be more than that.
    assert len(as_a_spare) >= 6
    assert max(as_a_spare) - min(as_a_spare) <= 4, as_a_spare
