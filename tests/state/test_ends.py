"""A snapshot that still exists is saved or handed over, however a job or an agent ends."""

import os
import re
import signal
import time

import pytest

from examples.local_etcd import LocalEtcd
from tests.state.waiting import until_round_2_waits
from tests.support.cluster import until
from tests.support.training import COUNTER, checkpoints

NEVER = ["--save-every", 10**6]


def start(training, *flags, **options):
    training.start(*flags, script=COUNTER, warm_start=False, **options)
    training.until_complete()


def test_a_lost_seat_is_saved_from_its_copy_and_the_stop_names_the_step(training, cluster):
    folder = cluster.folder / "ckpt"
    start(training, "--checkpoint-dir", folder, *NEVER)
    until(lambda: cluster.status()["snapshot"], "a snapshot in the status")
    cluster.on("node0").kill_node()
    until_round_2_waits(cluster)
    code, said = cluster.resilient("stop", "--wait")
    [step] = checkpoints(folder)
    assert code == 0
    assert re.search(rf"The job reached step \d+, and step {step} is saved", said)
    assert re.search(rf"last checkpoint: step {step}, .* ago", cluster.resilient("status")[1])
    assert cluster.on("node1").wait() == 1
    cluster.on("node1").says(f"step {step} is saved")

    cluster.start_in_order("node2", "node3")  # The script checks each rank's state as it restores.
    assert [entry.step for entry in cluster.until_noted("entered", 4)[2:]] == [step, step]


@pytest.mark.long
def test_a_job_that_has_spent_its_budget_saves_before_it_fails(training, cluster):
    folder = cluster.folder / "ckpt"
    cluster.flags = ["--max-restarts", 0]
    start(training, "--checkpoint-dir", folder, *NEVER, seats=1, workers=2)
    complete = cluster.journal("snapshot")[-4].step
    os.kill(training.ranks[1].pid, signal.SIGKILL)
    assert cluster.on("node0").wait() == 1
    assert checkpoints(folder)[0] >= complete > 0


@pytest.mark.long
def test_a_stop_that_cannot_save_exits_1_and_says_why(training, cluster):
    disk = cluster.folder / "disk"
    start(training, "--checkpoint-dir", disk / "ckpt", *NEVER, seats=1)
    disk.rename(cluster.folder / "gone")
    disk.touch()
    code, said = cluster.resilient("stop", "--wait")
    assert code == 1
    assert re.search("THE LAST SAVE HAS FAILED: .*Not a directory.* no step is saved", said)
    warning = cluster.status()["warnings"][0]
    assert "THE LAST SAVE HAS FAILED" in warning and warning.count("is not saved") == 1


@pytest.mark.long
def test_a_signal_to_one_agent_in_an_outage_of_etcd_saves_every_rank(training, cluster, tmp_path):
    folder = cluster.folder / "ckpt"
    with LocalEtcd(tmp_path / "etcd") as etcd:
        cluster.endpoint = etcd.endpoint
        start(training, "--checkpoint-dir", folder, *NEVER)
        etcd.kill()
        committed = training.committed()
        cluster.on("node1").signal(signal.SIGTERM)
        assert cluster.on("node1").wait() == 143
        assert until(lambda: checkpoints(folder))[0] >= committed


def test_a_drained_agent_with_the_only_snapshot_stays_until_it_is_fetched(training, cluster):
    start(training, seats=1)
    assert cluster.resilient("drain", "node0")[0] == 0
    until_round_2_waits(cluster)
    cluster.start("newcomer")
    assert training.restarts() == training.committed(1) + 1
    assert cluster.on("node0").wait() == 200


@pytest.mark.long
@pytest.mark.exhaustive
def test_the_copies_of_a_node_with_two_seats_are_on_the_other_node(training, cluster):
    training.prepare(script=COUNTER, seats=4, warm_start=False)
    agents = cluster.start_in_order(*"aabb")
    training.ranks = training.next_round()
    training.until_complete()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for agent in agents[2:]:
            agent.signal_node(number)
    cluster.start_in_order(*"cc")
    assert training.restarts() > 0


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_restarts_that_are_shorter_than_a_save_do_not_starve_the_saves(training, cluster):
    folder = cluster.folder / "ckpt"
    training.start("--checkpoint-dir", folder, script=COUNTER, seats=1, backoff=0)
    training.until_warm()
    began = training.committed()
    for _ in range(12):
        time.sleep(0.3)
        os.kill(training.ranks[0].pid, signal.SIGKILL)
        training.restarts()
    assert checkpoints(folder)[-1] > (began + training.committed()) / 2
    assert cluster.status()["failed_saves"] == 0
