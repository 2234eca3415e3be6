"""etcd fails, in every way that it can, under a job of real agents."""

import contextlib
import json
import os
import shutil
import signal
import time
from functools import partial

import psutil
import pytest

from examples.local_etcd import LocalEtcd, etcd_cluster
from rendezvous.store import Delete, Put, RefusedError
from tests.support.cluster import Cluster, until
from tests.support.etcd import call, keys_of, post, stored, write
from tests.support.observed import events, until_registered
from tests.support.processes import is_dead

NODE_LOST = 6


class Trio:
    def __init__(self, members):
        self.members = members
        self.endpoint = ",".join(member.endpoint for member in members)

    def signal(self, number):
        for member in self.members:
            member.process.send_signal(number)

    def kill(self):
        for member in self.members:
            member.kill()

    def start(self):
        for member in self.members:
            member.start(self.members)
        for member in self.members:
            member.wait_until_ready()

    def leader(self):
        def is_leader(member):
            status = call(member.endpoint, "maintenance/status", {})
            return status.get("leader") == status["header"]["member_id"]

        return until(lambda: next(filter(is_leader, self.members), None), "a leader")


@pytest.fixture
def etcd(tmp_path):
    with etcd_cluster(tmp_path) as members:
        yield Trio(members)


def running(cluster, *nodes, **policy):
    cluster.policy(timeouts={"node_lost": NODE_LOST}, **policy)
    cluster.start_in_order(*nodes)
    return cluster.round(1)


def kill(worker):
    os.kill(worker.pid, signal.SIGKILL)


def let_every_lease_pass():
    time.sleep(NODE_LOST + 3)


def is_undisturbed(cluster):
    """Kill a worker, and return whether that causes the job's only restart."""
    kill(cluster.round(1)[1])
    cluster.round(2)
    cluster.finish()
    cause = next(event["cause"] for event in events(cluster) if "cause" in event)
    assert (cause["kind"], cause["node"], cause["rank"]) == ("crash", "b", 1)
    return cluster.status()["restarts"] == 1


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGKILL, marks=[pytest.mark.long, pytest.mark.exhaustive]),
        signal.SIGSTOP,
    ],
)
def test_losing_the_leader_which_agents_talk_to_causes_no_restart(cluster, etcd, number):
    leader = etcd.leader()
    members = sorted(etcd.members, key=lambda member: member is not leader)
    cluster.endpoint = ",".join(member.endpoint for member in members)
    running(cluster, "a", "b")
    leader.process.send_signal(number)
    let_every_lease_pass()
    assert is_undisturbed(cluster)


@pytest.mark.parametrize(
    "how", ["killed", pytest.param("frozen", marks=[pytest.mark.long, pytest.mark.exhaustive])]
)
def test_an_outage_longer_than_every_lease_stops_nothing_and_nor_does_its_end(cluster, etcd, how):
    workers = running(cluster, "a", "b", "c")
    etcd.kill() if how == "killed" else etcd.signal(signal.SIGSTOP)
    cluster.on("b").says("Running workers continue")
    let_every_lease_pass()
    assert not any(is_dead(psutil.Process(worker.pid)) for worker in workers)
    etcd.start() if how == "killed" else etcd.signal(signal.SIGCONT)
    cluster.on("b").says("etcd answers again")
    let_every_lease_pass()
    assert is_undisturbed(cluster)


def test_a_fault_or_a_finish_in_an_outage_is_handled_when_it_ends(cluster, etcd):
    workers = running(cluster, "a", "b")
    etcd.kill()
    kill(workers[0])
    cluster.on("a").says("rank 0 on a exited with SIGKILL")
    etcd.start()
    cluster.round(2)

    etcd.kill()
    cluster.write("finish", "")
    for agent in cluster.agents:
        agent.says("workers have finished(.|\n)*; waited ")
    etcd.start()
    assert [agent.wait() for agent in cluster.agents] == [0, 0]


def test_a_lost_lease_a_short_pause_and_a_compaction_cause_no_restart(cluster, etcd):
    running(cluster, "a", "b")
    cluster.on("b").signal_node(signal.SIGSTOP)
    write(cluster, Put("/other", b""))
    call(
        etcd.endpoint,
        "kv/compaction",
        {"revision": call(etcd.endpoint, "kv/txn", {})["header"]["revision"]},
    )
    time.sleep(NODE_LOST / 2)
    cluster.on("b").signal_node(signal.SIGCONT)

    for lease in call(etcd.endpoint, "lease/leases", {})["leases"]:  # as a stalled leader can
        call(etcd.endpoint, "lease/revoke", lease)
    for node in "ab":
        cluster.on(node).says("lease had expired, so it registers again")
    let_every_lease_pass()
    assert is_undisturbed(cluster)


@pytest.mark.parametrize("comes_back", ["empty", "older"])
def test_agents_put_back_what_etcd_has_lost(cluster, etcd, comes_back):
    cluster.has_zombies = True  # Nobody waits for a node that is marked dead.
    running(cluster, "a", "b", "c", max_restarts=2)
    if comes_back == "older":
        etcd.kill()
        for member in etcd.members:
            shutil.copytree(member.folder, f"{member.folder}.old")
        etcd.start()
    assert cluster.resilient("mark-dead", "b", "--wait")[0] == 0
    second = cluster.round(2)
    assert cluster.on("b").wait() == 200

    etcd.kill()
    for member in etcd.members:
        shutil.rmtree(member.folder)
        if comes_back == "older":
            os.rename(f"{member.folder}.old", member.folder)
    for node in "ac":
        cluster.on(node).signal(signal.SIGSTOP)
    etcd.start()
    cluster.start("d")
    until_registered(cluster, "d")  # The newcomer gets in before the others.
    for node in "ac":
        cluster.on(node).signal(signal.SIGCONT)

    until(lambda: any(event["type"] == "restored" for event in events(cluster)))
    until(lambda: [spare["node"] for spare in cluster.status()["spares"]] == ["d"])
    status = cluster.status()
    assert [seat["node"] for seat in status["seats"]] == ["a", "c"]
    assert (status["phase"], status["round"], status["budget_used"]) == ("running", 2, 1)
    assert [entry["node"] for entry in status["excluded"]] == ["b"]
    kill(second[1])
    assert cluster.nodes(3) == ["a", "d"]
    assert cluster.status()["budget_used"] == 2
    cluster.finish()


def test_a_corrupt_or_deleted_record_is_mended_and_a_newer_one_is_named(cluster):
    running(cluster, "a", "b")
    keys = keys_of(cluster)

    def has_an_arbiter_since(revision):
        entry = stored(cluster).get("arbiter")
        return entry and entry.revision > revision and entry.value.startswith(b"{")

    for damage in (Put(keys.job, b"{not json"), Delete(keys.root), Put(keys.election, b"\xff")):
        before = stored(cluster)["arbiter"].revision
        write(cluster, damage)
        until(partial(has_an_arbiter_since, before))
        until(lambda: len(cluster.status()["seats"]) == 2)
    assert cluster.status()["restarts"] == 0

    write(cluster, Put(keys.seat(cluster.status()["seats"][1]["agent"]), b"[]"))
    assert cluster.nodes(2) == ["a", "b"]

    newer = json.dumps(json.loads(stored(cluster)["job"].value) | {"format": 2}).encode()
    write(cluster, Put(keys.job, newer))
    for agent in [*cluster.agents, cluster.start("c")]:
        assert agent.wait() == 1
        agent.says("has format 2, and this version reads format 1. Upgrade")
    assert stored(cluster)["job"].value == newer


def test_a_full_etcd_stops_no_training_and_says_what_to_do(tmp_path):
    with (
        LocalEtcd(tmp_path / "small", flags=["--quota-backend-bytes", "1000000"]) as etcd,
        contextlib.closing(Cluster(tmp_path / "job", etcd.endpoint)) as cluster,
    ):
        workers = running(cluster, "a", "b")
        with pytest.raises(RefusedError, match="space exceeded"):
            for _ in range(1000):
                write(cluster, Put("/junk", bytes(100_000)))
        kill(workers[0])
        cluster.on("a").says("database space exceeded. Compact and defragment it")
        assert not is_dead(psutil.Process(workers[1].pid))

        write(cluster, Delete("/junk"))
        revision = call(etcd.endpoint, "kv/txn", {})["header"]["revision"]
        call(etcd.endpoint, "kv/compaction", {"revision": revision, "physical": True})
        post(etcd.endpoint, "maintenance/defragment", {})
        for alarm in post(etcd.endpoint, "maintenance/alarm", {})["alarms"]:
            post(etcd.endpoint, "maintenance/alarm", alarm | {"action": "DEACTIVATE"})
        assert cluster.nodes(2) == ["a", "b"]
        cluster.finish()
