"""`resilient` commands and `JobClient`, on a job of real agents."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_agent import JobClient
from elastic_agent.client import reading, views
from elastic_agent.client.reading import KEYS_IN_A_PAGE
from rendezvous.records.agents import AgentRecord, Election, Seat
from rendezvous.records.base import Endpoint
from rendezvous.records.faults import stop_for
from rendezvous.records.job import Job
from rendezvous.records.spec import JobSpec, Task
from rendezvous.store import Delete, Put
from rendezvous.store.memory import MemoryStore
from tests.support.cluster import BIN, until
from tests.support.dashboard import records_of, store
from tests.support.etcd import keys_of, settings_for, write
from tests.support.observed import history, until_registered

SAVE_ON_SIGTERM = """
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), note("saved"), sys.exit(0)))
note("ready")
"""


@pytest.mark.parametrize("name", ["a", "127.0.0.2"])
def test_mark_dead_moves_a_frozen_arbiters_seat_without_waiting_for_anything(cluster, name):
    cluster.has_zombies = True
    cluster.policy(timeouts={"node_lost": "10m"})
    a = cluster.start("a", "--local-addr", "127.0.0.2")
    until_registered(cluster, "a")
    until(lambda: cluster.status()["arbiter"])
    cluster.start_in_order("b", "c")
    cluster.round(1)
    a.signal_node(signal.SIGSTOP)

    code, output = cluster.resilient("mark-dead", name, "--reason", "ticket 7", "--wait")
    assert code == 0 and "node a is marked dead. Seats that move: 0. Now running" in output
    assert cluster.nodes(2) == ["c", "b"]
    cause = history(cluster)["rounds"][0]["cause"]
    assert cause["text"] == "node a (seat 0) was marked dead by an operator (ticket 7)"
    assert "already excluded" in cluster.resilient("mark-dead", name)[1]
    a.signal_node(signal.SIGCONT)
    assert a.wait() == 200

    for expected in ("may be used again", "is not excluded"):
        code, output = cluster.resilient("revive", name)
        assert code == 0 and expected in output
    cluster.start("a")
    [spare] = until(lambda: cluster.status()["spares"], "a spare")
    assert (spare["node"], spare["why_no_seat"]) == ("a", "every seat is filled")
    assert "no seat: every seat is filled" in cluster.resilient("status")[1]
    cluster.finish()
    assert cluster.status()["restarts"] == 1


def test_drain_gives_grace_costs_nothing_and_says_first_that_no_spare_is_ready(cluster):
    cluster.policy(max_restarts=0, rules=[{"when": {"cause": "preempted"}, "action": "fail_job"}])
    cluster.opening(SAVE_ON_SIGTERM)
    _, b = cluster.start_in_order("a", "b")
    cluster.until_noted("ready", 2)
    code, output = cluster.resilient(
        "drain", cluster.status()["seats"][1]["agent"], "--timeout", "0.1"
    )
    assert code == 1 and "the order was recorded, but after 0.1 s" in output
    assert output.startswith("b has 1 seat, and no spare is ready")
    assert b.wait() == 200
    cluster.start("c")
    assert cluster.nodes(2) == ["a", "c"]
    assert len(cluster.journal("saved")) == 2
    assert cluster.status()["budget_used"] == 0


def test_restart_and_stop_act_on_the_whole_job_and_can_be_repeated(cluster):
    cluster.opening(SAVE_ON_SIGTERM)
    agents = cluster.start_in_order("a", "b", "c")
    cluster.until_noted("ready", 2)
    client = JobClient(cluster.endpoint, cluster.job_id)
    with ThreadPoolExecutor() as threads:
        followed = threads.submit(list, client.events())
        assert "round 1 is being stopped" in client.restart("new data")
        assert "no round is running" in client.restart(wait=True)
        assert cluster.nodes(2) == ["a", "b"]
        cluster.until_noted("ready", 4)
        assert "is being stopped" in client.stop("over budget")
        assert "already being stopped. Now stopped" in client.stop(wait=True)
        assert [agent.wait() for agent in agents] == [1, 1, 1]
    assert [e["type"] for e in followed.result()] == ["started", "restarting", "started", "stopped"]
    assert client.history()["rounds"][0]["cause"]["order"] == "restart"
    assert client.status()["reason"].endswith("by an operator in round 2 (over budget).")
    assert len(cluster.journal("saved")) == 4
    assert "has already ended" in client.stop()
    assert cluster.resilient("restart")[0] == 1
    assert (client.status()["phase"], client.status()["budget_used"]) == ("stopped", 0)


def test_an_unknown_or_ambiguous_name_changes_nothing_and_lists_the_candidates(cluster):
    cluster.policy(warm_start=False)
    cluster.start_in_order("gpu-1", "gpu-2")
    cluster.round(1)
    before, job_id = cluster.status(), cluster.job_id
    for order in ("mark-dead", "drain", "revive"):
        for name in ("gpu", "127.0.0.1"):
            code, output = cluster.resilient(order, name)
            assert code == 1 and "gpu-1, gpu-2. Nothing was changed" in output
    cluster.conf = f"etcd_prefix=/{job_id}"
    cluster.start("x")
    until(JobClient(cluster.endpoint, conf=cluster.conf).jobs, "a job under that prefix")
    for cluster.job_id, expected in (("typo", 1), ("", 2)):
        code, output = cluster.resilient("stop")
        assert code == expected and f"this etcd server has these jobs: {job_id}." in output
    assert [job["job"] for job in json.loads(cluster.resilient("status", "--json")[1])] == [job_id]
    cluster.job_id, cluster.conf = job_id, ""
    assert cluster.status() | {"progress": before["progress"]} == before  # That moves by itself.


def test_a_job_whose_agents_are_gone_is_not_running_however_long_their_leases(cluster):
    cluster.policy(timeouts={"node_lost": "1h"})
    agents = cluster.start_in_order("a", "b")
    cluster.round(1)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for agent in agents:
            agent.signal_node(number)
    until(lambda: cluster.status()["phase"] == "abandoned")
    assert {seat["state"] for seat in cluster.status()["seats"]} == {"gone"}
    assert "Now stopped" in cluster.resilient("stop", "--wait")[1]


def test_history_tells_the_night_and_the_terminal_obeys_none_of_it(cluster):
    cluster.start_in_order("a", "b\x1b[2J")
    cluster.order(cluster.round(1)[1], r"raise ValueError('\x07<b>bad</b>')")
    os.kill(cluster.round(2)[1].pid, signal.SIGSEGV)
    cluster.round(3)
    cluster.finish()
    told = history(cluster)
    assert told["faults_by_node"] == {"b\x1b[2J": {"crash": 2}}
    assert [list(r["phases"])[:3] for r in told["rounds"]] == [["notice", "stop", "seat"]] * 2 + [
        []
    ]
    assert told["goodput"] == pytest.approx(1 - told["time_lost"] / told["elapsed"], abs=0.01)
    assert 0 < told["time_lost"] < told["elapsed"]
    text = cluster.resilient("history", "--errors")[1] + cluster.resilient("status")[1]
    for part in (
        "goodput",
        "2 crash",
        "exited with SIGSEGV",
        "Traceback",
        "(notice ",
        "succeeded",
    ):
        assert part in text
    assert "\x1b" not in text and "\x07" not in text


def test_at_2048_seats_status_fits_on_a_screen_with_the_problems_first(cluster):
    keys, task = keys_of(cluster), Task(role="r", script="s")
    job = Job(run="r", spec=JobSpec(size=2048, workers_per_seat=8), phase="running")
    election = Election(agent="0", beacon=Endpoint(address="x", port=1))
    puts = [Put(keys.job, job.encode()), Put(keys.election, election.encode())]
    for number in range(2048):
        where = {"agent": str(number), "node": f"gpu-{number}-é", "address": "x", "task": task}
        puts.append(
            Put(keys.seat(str(number)), Seat(**where, number=number, role_index=0).encode())
        )
        if number != 1999:
            puts.append(Put(keys.member(str(number)), AgentRecord(**where, run="r").encode()))
    for start in range(0, len(puts), 128):
        write(cluster, *puts[start : start + 128])
    line, env = [BIN / "resilient", "status", *cluster.job_flags], {"PYTHONIOENCODING": "ascii"}
    lines = subprocess.check_output(line, env=env, text=True).splitlines()
    assert len(lines) < 24
    assert lines[2] == "seats (1 gone, 2047 running):" and "gpu-1999-" in lines[3]


def test_all_jobs_are_listed_wherever_a_page_of_keys_ends(cluster, own_etcd):
    large = records_of("b", [f"n{number}" for number in range(KEYS_IN_A_PAGE)])
    with_long_history = [
        Put(settings_for("", "d").keys.event(n), b"") for n in range(KEYS_IN_A_PAGE)
    ]
    stray = [Put(keys_of(cluster).all_jobs + key, b"") for key in ("job", "c/seats/job", "z")]
    store(cluster.endpoint, large, with_long_history, stray, *map(records_of, ("a", "b/c", "d")))
    assert JobClient(cluster.endpoint).jobs() == ["a", "b", "b/c", "d"]


def test_a_job_that_is_forgotten_while_all_are_listed_is_left_out_and_a_failed_one_is_first():
    async def list_jobs():
        etcd, settings = MemoryStore(), settings_for("")
        for job, phase in {"a": "abandoned", "b": "succeeded", "c": "failed"}.items():
            await etcd.write(records_of(job, phase=phase), {})
        ids = await reading.job_ids(etcd, settings.keys)
        await etcd.write([Delete(reading.keys_of(settings, "b").root)], {})
        return await reading.describe_jobs(etcd, settings, ids, views.status)

    listed = reading.problems_first(asyncio.run(list_jobs()).values())
    assert [job["job"] for job in listed] == ["c", "a"]


def test_a_requeue_is_no_fault_of_a_node(cluster):
    store(cluster.endpoint, records_of(cluster.job_id, causes=[stop_for("requeued")]))
    assert history(cluster)["faults_by_node"] == {}


@pytest.mark.parametrize("name", ["rendezvous.py", "rendezvous/__init__.py"])
def test_a_users_module_named_rendezvous_is_named_as_the_cause_and_is_not_run(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("raise SystemExit(7)")
    script = tmp_path / "script.py"
    script.write_text("from elastic_agent import heartbeat\nfrom elastic_agent import JobClient")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ImportError: elastic_agent.JobClient needs")
    assert str(tmp_path / name) in error and "Rename yours" in error


def test_status_watches_and_needs_no_torch(cluster):
    cluster.start("a")
    until_registered(cluster, "a")
    line = [
        "-X",
        "importtime",
        BIN / "resilient",
        "status",
        "--watch",
        "--json",
        *cluster.job_flags,
    ]
    watcher = cluster.execute(sys.executable, *line)
    watcher.says('"phase": "waiting"')
    cluster.start("b")
    watcher.says('"phase": "running"')
    assert "torch" not in {line.split()[-1] for line in watcher.output.splitlines()}


def test_the_client_works_inside_an_event_loop(cluster):
    async def notebook():
        return JobClient(cluster.endpoint, conf={"etcd_prefix": "/empty"}).jobs()

    assert asyncio.run(notebook()) == []


def test_doctor_finds_a_sound_set_up_sound_and_names_the_fix_for_each_fault(cluster):
    def doctor(*flags, **env):
        line = [BIN / "resilient", "doctor", *flags]
        done = subprocess.run(
            line,
            env=cluster.env | env,
            cwd=cluster.folder,
            capture_output=True,
            text=True,
            check=False,
        )
        return done.returncode, {line.split()[1]: line for line in done.stdout.splitlines()}

    code, found = doctor(*cluster.job_flags, "--local-addr", "127.0.0.1")
    assert code == 0
    assert [name for name, line in found.items() if not line.startswith("ok")] in (
        ["address"],
        ["nccl", "address"],
    )
    assert "wrote, watched and removed" in found["store"] and "etcd 3." in found["etcd"]

    cluster.write("policy.yaml", "max_restart: 3")
    cluster.write("torchrun", "#!/bin/sh\necho unrecognized arguments >&2").chmod(0o755)
    flags = [
        "--rdzv-endpoint",
        "127.0.0.1:1",
        "--restart-policy",
        "policy.yaml",
        "--local-addr",
        "no address",
    ]
    pod = {"KUBERNETES_SERVICE_HOST": "", "HOSTNAME": "j-worker-0", "PET_NNODES": "2"}
    code, found = doctor(*flags, PATH=str(cluster.folder), **pod)
    assert code == 1
    for name, fix in {
        "hook": "launch with `resilient run`",
        "etcd": "Check --rdzv-endpoint",
        "store": "Check --rdzv-endpoint",
        "address": "Pass --local-addr",
        "policy": "Did you mean 'max_restarts'",
        "kubernetes": "Have more replicas",
    }.items():
        assert found[name].startswith("FAIL") and fix in found[name]
