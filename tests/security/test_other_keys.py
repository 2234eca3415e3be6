"""Machines that share no folder each make a key of their own."""

import re
import shlex
import shutil
import time

import psutil
import pytest

from examples.local_etcd import LocalEtcd, free_port
from tests.security.test_servers import static
from tests.support.cluster import until
from tests.support.etcd import stored
from tests.support.processes import is_dead
from tests.support.training import COUNTER


def own_home(cluster, node):
    (home := cluster.folder / f"home of {node}").mkdir(exist_ok=True)
    return {"HOME": str(home)}


def key_file(cluster, node):
    return cluster.folder / f"home of {node}" / ".torchrun-resilient" / "key"


def copy_command(agent):
    return shlex.split(agent.says("`(scp .*)`")[1])


def test_with_an_embedded_etcd_the_agent_stops_and_says_how_to_copy_the_key(cluster):
    static(cluster, port := free_port(), 0, env=own_home(cluster, "a"))
    lonely = static(cluster, port, 1, env=own_home(cluster, "b"))
    assert lonely.wait() == 2
    path = key_file(cluster, "b")
    assert copy_command(lonely) == ["scp", f"127.0.0.1:{path}", str(path)]
    shutil.copy(key_file(cluster, "a"), path)
    static(cluster, port, 1, env=own_home(cluster, "b"))
    cluster.round(1)
    cluster.finish()


def test_a_variable_supplies_the_key_and_does_not_reach_the_workers(cluster):
    cluster.opening("note('has key', found='sesame' in str(os.environ))")
    path = cluster.folder / "key"
    path.write_text("open sesame\r\n", encoding="utf-8-sig")
    static(cluster, port := free_port(), 0, env={"RESILIENT_KEY": "open sesame"})
    static(cluster, port, 1, env={"RESILIENT_KEY_FILE": str(path)})
    assert [entry.found for entry in cluster.until_noted("has key", 2)] == [False, False]
    cluster.finish()


@pytest.mark.long
def test_a_plain_script_on_an_external_etcd_restarts_and_trains_through_an_outage(
    cluster, tmp_path
):
    cluster.size = 1
    cluster.policy(timeouts={"node_lost": 3}, placement={"reuse_after": 0})
    with LocalEtcd(tmp_path / "etcd") as etcd:
        cluster.endpoint = etcd.endpoint
        first = cluster.start("a", env=own_home(cluster, "a"))
        cluster.round(1)
        seated = cluster.start("b", env=own_home(cluster, "b"))
        seated.says("cannot fetch the job's code, as 127.0.0.1 has another key")
        first.kill_node()
        [worker] = cluster.round(2)
        cluster.start("c", env=own_home(cluster, "c")).says("is a spare")
        until(lambda: b'"keys_differ":true' in stored(cluster)["census"].value)
        etcd.kill()
        # If the spare did not answer the seat's calls, the worker would be killed in this time.
        seated.says("cannot reach etcd")
        time.sleep(7)
        assert not is_dead(psutil.Process(worker.pid))


def test_a_job_with_snapshots_fails_at_once_and_says_how_to_copy_the_key(cluster, training):
    training.prepare(script=COUNTER, warm_start=False)
    agents = [cluster.start(node, env=own_home(cluster, node)) for node in "ab"]
    assert [agent.wait() for agent in agents] == [1, 1]
    for agent in agents:
        agent.says("the job failed: its snapshots need the same key on every node")
    [told] = (agent for agent in agents if re.search("`scp", agent.output))
    assert copy_command(told)[2] == str(key_file(cluster, told.node))


@pytest.mark.long
def test_a_spare_that_could_not_fetch_the_snapshots_leaves_before_it_is_needed(cluster, training):
    training.start(script=COUNTER, seats=1, warm_start=False)
    spare = cluster.start("spare", env=own_home(cluster, "spare"))
    assert spare.wait() == 2
    spare.says("cannot get a seat in job .*its snapshots need another key.*`scp ")
    cluster.start("another").says("is a spare")
    assert (cluster.status()["phase"], cluster.status()["restarts"]) == ("running", 0)
