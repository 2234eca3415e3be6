"""Runs and ids, and agents that do not fit the job."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.support.cluster import PUPPET, until
from tests.support.observed import until_registered


def test_an_id_that_is_used_again_is_a_new_run(cluster):
    cluster.start_in_order("a", "b")
    os.kill(cluster.round(1)[0].pid, signal.SIGKILL)
    cluster.round(2)
    cluster.finish()
    first = cluster.status()
    agents = [cluster.start(node) for node in "ab"]
    assert [agent.wait() for agent in agents] == [0, 0]
    assert cluster.status()["run"] != first["run"]
    assert (cluster.status()["restarts"], len(cluster.journal("started"))) == (0, 6)


def test_a_verdict_is_repeated_only_to_an_agent_that_comes_late(cluster):
    def runs(node):
        agent = cluster.start(node)
        cluster.finish(agent)
        return "NOTHING WAS RUN" not in agent.output

    cluster.size, cluster.conf = 1, "submission=one"
    assert [runs("a"), runs("late"), runs("a"), runs("late"), runs("late")] == [1, 0, 1, 0, 1]
    cluster.script = [*cluster.script, "--other"]
    assert runs("b")
    cluster.conf = "submission=two"
    assert runs("c")
    assert len(cluster.journal("started")) == 5


def test_a_batch_script_that_launches_again_runs_again(cluster):
    cluster.size = 1
    for node in "aab":
        cluster.finish(cluster.start(node, env={"SLURM_JOB_ID": "7"}))
    assert len(cluster.journal("started")) == 3


def test_a_run_that_was_interrupted_is_not_resumed_by_an_edited_script(cluster):
    script = cluster.folder / "train.py"
    shutil.copy(PUPPET, script)
    cluster.size, cluster.script, cluster.conf = 1, [script], "submission=one"
    cluster.start("a")
    cluster.until_noted("started")
    cluster.on("a").signal(signal.SIGINT)
    cluster.on("a").wait()
    script.write_text(f"{script.read_text()}# edited\n")
    cluster.start("a").says("the script has changed since its last run, so this begins a new run")
    assert [entry.round for entry in cluster.until_noted("started", 2)] == [1, 1]


def test_only_arguments_that_differed_at_the_launch_may_differ_later(cluster):
    def start(node, *arguments):
        cluster.script = [PUPPET, *arguments]
        return cluster.start(node)

    def replace_b(round_, *arguments):
        cluster.on("b").signal(signal.SIGTERM)
        cluster.on("b").wait()
        start("b", *arguments)
        cluster.round(round_)

    cluster.policy(placement={"reuse_after": 0})
    a = start("a", "--part=a", "--lr", "1")
    until_registered(cluster, "a")
    start("b", "--part=b", "--lr", "1")
    cluster.round(1)
    stray = start("c", "--part=b", "--lr", "2")
    assert stray.wait() == 2
    stray.says(r"gives puppet.py other arguments \(--lr\)")
    replace_b(2, "--part=b", "--lr", "1")
    assert cluster.status()["warnings"] == []

    replace_b(3, "--lr=1", "--part=c")
    warning = "WARNING: from round 3 on, the script has OTHER ARGUMENTS .* seat 1 on b: --part"
    a.says(warning)
    assert re.search(warning, cluster.resilient("status")[1])
    events = json.loads(cluster.resilient("history", "--json")[1])["events"]
    assert [e["node"] for e in events if e["type"] == "other_arguments"] == ["b"]
    cluster.finish()
    for node in "ab":
        cluster.on(node).says(f"{warning}(.|\n)*the job succeeded(.|\n)*{warning}")


def test_a_run_that_all_its_agents_left_is_resumed_with_its_count(cluster):
    cluster.policy(timeouts={"node_lost": 2})
    agents = cluster.start_in_order("a", "b")
    os.kill(cluster.round(1)[0].pid, signal.SIGKILL)
    cluster.round(2)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for agent in agents:
            agent.signal_node(number)
    until(lambda: cluster.status()["phase"] == "abandoned")
    cluster.start("a"), cluster.start("b")
    cluster.round(3)
    assert cluster.status()["budget_used"] == 2
    cluster.finish()


def test_names_stay_names_and_like_ids_do_not_meet(cluster):
    cluster.size, base = 1, cluster.job_id
    node = "rack 1/'n\" $(x)"
    for job_id in (base, f"{base}/b", f"{base}b", f"{base} '\"/../"):
        cluster.job_id = job_id
        cluster.start(node)
        until_registered(cluster, node)
        assert [seat["node"] for seat in until(lambda: cluster.status()["seats"])] == [node]
    cluster.finish()


def test_a_newcomer_that_does_not_fit_is_told_why_and_harms_nothing(cluster):
    cluster.start("a", "--node-rank", 0)
    until_registered(cluster, "a")
    cluster.start("b", "--node-rank", 1)
    cluster.round(1)
    cluster.write("other.yaml", "max_restarts: 9\ntimeouts: {node_lost: 1m}")
    for flags, message in [
        (["--nnodes", 3], "it has --nnodes 2, and this agent has --nnodes 3"),
        (
            ["--nproc-per-node", 2],
            "it has --nproc-per-node 1, and this agent has --nproc-per-node 2",
        ),
        (["--node-rank", 1], "an agent on b has already asked for seat 1"),
        (["--role", "other"], "would run puppet.py as role other"),
        (["--restart-policy", "other.yaml"], "max_restarts is 5 in the job and 9 here.*node_lost"),
    ]:
        newcomer = cluster.start("c", *flags)
        assert newcomer.wait() == 2
        newcomer.says(message)
        assert "Traceback" not in newcomer.output
    cluster.finish()
    assert cluster.status()["restarts"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nnodes", "2:4"], "is a range, and the gang's size is fixed. Pass --nnodes 2"),
        (["--nnodes", "two"], "Give the gang's size"),
        (["--rdzv-id", "none"], "no id, so it could merge with another job"),
        (["--rdzv-endpoint", "a b"], "is not an address"),
        (
            ["--rdzv-endpoint", "127.0.0.1:1", "--rdzv-conf", "read_timeout=1"],
            "refused. Check that etcd",
        ),
        (["--rdzv-conf", "protocol"], "has no value"),
        (["--nproc-per-node", "0"], "Give at least 1"),
        (["--max-restarts", "-1"], "Give a whole number"),
        (["--restart-policy", "absent.yaml"], "absent.yaml: cannot read the restart policy"),
        (["absent.py"], "the script 'absent.py' does not exist"),
        (["-m", "absent"], "there is no module 'absent'"),
        (["--no-python", "absent"], "'absent' is not an executable file"),
    ],
)
def test_bad_input_gets_its_cause_and_its_fix_before_anything_starts(cluster, flags, message):
    agent = cluster.start("a", *flags)
    assert agent.wait() == 2
    agent.says(message)
    assert "Traceback" not in agent.output
    assert cluster.resilient("status")[0] == 1
