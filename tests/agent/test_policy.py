"""Each action of the policy, health checks and `notify`, with real agents."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import BIN, PUPPET, until
from tests.support.etcd import stored
from tests.support.observed import cause_of, excluded, until_seats_filled, until_spare

ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
PEER_GONE = "raise RuntimeError('Connection closed by peer')"


def appender(name):
    return [sys.executable, "-c", f"import sys; open({name!r}, 'a').write(sys.stdin.read())"]


def lines_in(cluster, name):
    path = cluster.folder / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_fail_job_ends_every_agent_at_once_and_each_names_rank_node_and_rule(cluster):
    cluster.policy(
        rules=[{"name": "bad-config", "when": {"exit_codes": [42]}, "action": "fail_job"}]
    )
    agents = cluster.start_in_order("a", "b", "c")
    cluster.order(cluster.round(1)[1], "sys.exit(42)")
    assert [agent.wait() for agent in agents] == [1, 1, 1]
    for agent in agents:
        agent.says(
            "the job failed: .*rank 1 on b exited with code 42.*rule 'bad-config' says fail_job"
        )
    assert len(cluster.journal("started")) == 2


@pytest.mark.parametrize("has_spare", [True, False])
def test_a_node_with_an_ecc_error_stays_out_until_it_is_revived(cluster, has_spare):
    cluster.policy(placement={"reuse_after": 0})
    _, *on_b = cluster.start_in_order("a", "b", "b")
    if has_spare:
        cluster.start("c")
        until_spare(cluster, "c")
    cluster.order(cluster.round(1)[1], ECC)
    assert [agent.wait() for agent in on_b] == [200, 200]
    assert cluster.start("b").wait() == 200
    cluster.on("b").says("node b is excluded .*uncorrectable ECC.*resilient revive b")
    if not has_spare:
        until_seats_filled(cluster, 1)
        cluster.start("c")
    assert cluster.nodes(2) == ["a", "c"]

    assert cluster.resilient("revive", "b")[0] == 0
    cluster.start("b")
    until_spare(cluster, "b")
    cluster.finish()


def test_under_slurm_an_excluded_agent_idles_and_has_the_jobs_verdict(cluster):
    cluster.env["SLURM_JOB_ID"] = "7"
    cluster.policy(rules=[{"when": {"signals": "KILL"}, "action": "replace_node", "counts": False}])
    agents = cluster.start_in_order("a", "b", "c")
    cluster.order(cluster.round(1)[1], "sys.exit(137)")
    assert cluster.nodes(2) == ["a", "c"]
    assert list(excluded(cluster)) == ["b"]
    assert cluster.status()["budget_used"] == 0
    cluster.finish(*agents)


def test_a_node_that_failed_its_health_check_stays_in_once_it_is_mended_and_revived(cluster):
    cluster.env["SLURM_JOB_ID"] = "7"
    cluster.policy(health_check=["sh", "-c", 'test ! -e "sick-$PET_NODE_NAME"'])
    sick = cluster.write("sick-b", "")
    agents = cluster.start_in_order("a", "b")
    until(lambda: cluster.status()["excluded"] and b'"unfit"' not in agent_records(cluster))
    sick.unlink()
    assert cluster.resilient("revive", "b")[0] == 0
    assert cluster.nodes(1) == ["a", "b"]
    cluster.finish(*agents)


def agent_records(cluster):
    return b"".join(e.value for key, e in stored(cluster).items() if key.startswith("members/"))


def test_recreate_all_ends_every_agent_and_keeps_the_budget_and_the_exclusions(cluster):
    cluster.policy(
        rules=[{"when": {"exit_codes": 9}, "action": "recreate_all"}],
        placement={"command": appender("requests")},
    )
    a, b, c = cluster.start_in_order("a", "b", "c")
    cluster.order(cluster.round(1)[1], ECC)
    cluster.order(cluster.round(2)[0], "sys.exit(9)")
    assert [a.wait(), b.wait(), c.wait()] == [201, 200, 201]
    assert [r["action"] for r in lines_in(cluster, "requests")] == ["replace_node", "recreate_all"]
    assert cluster.start("b").wait() == 200
    cluster.start("a"), cluster.start("c")
    assert cluster.nodes(3) == ["a", "c"]
    assert cluster.status()["budget_used"] == 2
    cluster.finish()


@pytest.mark.parametrize(
    "times", [6, pytest.param(50, marks=[pytest.mark.long, pytest.mark.exhaustive])]
)
def test_the_culprit_is_blamed_every_time(cluster, times):
    """In every other round its victims report first, and it takes a while to die."""
    chance = random.Random(0)
    cluster.workers = 2
    cluster.policy(max_restarts="unlimited")
    cluster.start_in_order("a", "b")
    culprits = [chance.randrange(4) for _ in range(times)]
    for number, rank in enumerate(culprits, start=1):
        victims = cluster.round(number)
        culprit = victims.pop(rank)
        if number % 2:
            cluster.order(culprit, "sys.exit(3)")
        for victim in victims:
            cluster.order(victim, ("time.sleep(0.05)\n" if number % 2 else "") + PEER_GONE)
        if not number % 2:
            until(lambda: has_report(cluster, number))  # noqa: B023
            cluster.order(culprit, "time.sleep(0.05); sys.exit(3)")
    cluster.round(times + 1)
    rounds = json.loads(cluster.resilient("history", "--json")[1])["rounds"][:times]
    assert [(r["cause"]["rank"], r["cause"]["exit_code"]) for r in rounds] == [
        (c, 3) for c in culprits
    ]


def has_report(cluster, round_):
    reports = [
        json.loads(e.value) for key, e in stored(cluster).items() if key.startswith("reports/")
    ]
    return any(report["round"] == round_ and "fault" in report for report in reports)


def test_a_health_check_keeps_a_sick_node_out_before_it_sits_and_after_a_fault(cluster):
    check = 'test ! -e "sick-$PET_NODE_NAME" || { echo no GPU; exit 1; }'
    check += '; test "$PET_NODE_NAME" != slow || sleep 99'
    cluster.policy(health_check=["sh", "-c", check], timeouts={"health_check": 3})
    cluster.write("sick-x", "")
    _, b, _ = cluster.start_in_order("a", "b", "c")
    assert [cluster.start(node).wait() for node in ("x", "slow")] == [200, 200]
    assert "did not finish within 3 s" in excluded(cluster)["slow"]
    cluster.write("sick-b", "")
    os.kill(cluster.round(1)[1].pid, signal.SIGKILL)
    assert b.wait() == 200
    assert cluster.nodes(2) == ["a", "c"]
    assert cause_of(cluster, 1, "kind", "node") == ("hardware", "b")
    assert "no GPU" in excluded(cluster)["b"]
    cluster.finish()


def test_notify_gets_each_event_once_and_delays_no_restart(cluster):
    cluster.policy(notify=["sh", "-c", "until test -e open; do sleep 0.05; done; cat >> events"])
    cluster.start_in_order("a", "b")
    os.kill(cluster.round(1)[0].pid, signal.SIGKILL)
    cluster.round(2)
    assert lines_in(cluster, "events") == []
    cluster.write("open", "")
    cluster.finish()
    events = lines_in(cluster, "events")
    assert [e["type"] for e in events] == ["started", "restarting", "started", "succeeded"]
    assert len({e["id"] for e in events}) == 4
    assert (events[1]["cause"]["node"], events[1]["cause"]["signal"]) == ("a", 9)


def test_an_event_and_a_request_outlive_the_arbiter_that_was_handling_them(cluster):
    def slow_on_a(name):
        return ["sh", "-c", f'cat >> {name}; test "$PET_NODE_NAME" != a || sleep 99']

    cluster.policy(notify=slow_on_a("events"), placement={"command": slow_on_a("requests")})
    a, b, _ = cluster.start_in_order("a", "b", "c")
    cluster.round(1)
    b.kill_node()
    until(lambda: lines_in(cluster, "requests") and lines_in(cluster, "events"))
    cluster.round(2)
    a.kill_node()
    until_seats_filled(cluster, 1)
    until(lambda: len(lines_in(cluster, "requests")) == 3)
    first, *again = lines_in(cluster, "requests")
    assert first["id"] in [request["id"] for request in again]
    assert {request["node"] for request in again} == {"a", "b"}
    until(lambda: "with no time limit" in cluster.status()["waiting_for"])
    cluster.start("d")
    cluster.round(3)
    cluster.finish()
    numbers = [event["number"] for event in lines_in(cluster, "events")]
    assert numbers == [1, *range(1, numbers[-1] + 1)]


def test_a_provider_that_fails_says_why_and_the_job_goes_on_with_spares(cluster):
    cluster.policy(
        placement={"command": ["sh", "-c", "test -e quota || { echo no quota; exit 7; }"]}
    )
    _, b, _ = cluster.start_in_order("a", "b", "c")
    cluster.round(1)
    b.kill_node()
    assert cluster.nodes(2) == ["a", "c"]
    until(lambda: "exited with code 7: no quota" in str(cluster.status()["provider_problem"]))
    until(lambda: "no quota" in cluster.resilient("status")[1])
    cluster.write("quota", "")
    until(lambda: cluster.status()["provider_problem"] is None)
    cluster.finish()


def test_a_provider_is_asked_when_a_node_is_blamed_twice_but_not_for_the_scripts_errors(cluster):
    cluster.policy(max_restarts=5, placement={"command": appender("requests")})
    cluster.start_in_order("a", "b")
    for number, order in enumerate(["1 / 0", "1 / 0", "os.abort()", "os.abort()"], start=1):
        cluster.order(cluster.round(number)[1], order)
    [request] = until(lambda: lines_in(cluster, "requests"))
    assert (request["node"], request["avoid"]) == ("b", ["b"])
    assert re.search("blamed twice in a row.*SIGABRT", request["reason"])
    assert cluster.nodes(5) == ["a", "b"]


def test_with_success_rank0_the_others_are_stopped(cluster):
    cluster.policy(success="rank0")
    agents = cluster.start_in_order("a", "b")
    cluster.order(cluster.round(1)[0], "sys.exit(0)")
    assert [agent.wait() for agent in agents] == [0, 0]


def test_the_final_report_has_the_whole_story_and_goes_to_the_termination_log(cluster):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-m", "true"], check=False).returncode
    ):
        pytest.skip("this user may not make a mount namespace")
    cluster.policy(
        max_repeats=2,
        backoff="0.1s",
        rules=[{"name": "typos", "when": {"stderr": "KeyError"}, "action": "restart"}],
    )
    cluster.opening("def load(): raise KeyError('lr')\nload()")
    mounts = "mkdir dev; mount --rbind /dev dev; mount -t tmpfs none /dev; ln -s $PWD/dev/* /dev"
    line = f"{mounts}; touch log; ln -s $PWD/log /dev/termination-log; exec $0 run --standalone $1"
    assert cluster.execute("unshare", "-m", "sh", "-c", line, BIN / "resilient", PUPPET).wait() == 1
    report = (cluster.folder / "log").read_text()
    for part in (
        "this error has ended 2 rounds in a row",
        "Rule: typos",
        "1 restart, ",
        "Lost ",
        "in load",
    ):
        assert part in report
