"""Machines that share no folder each make a key of their own."""

import re
import shlex
import shutil
import time

import psutil
import pytest

from elastic_agent.embedded_etcd.unshared_key import PEERS_WAIT
from elastic_agent.platforms import key_files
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


def test_with_an_embedded_etcd_the_agents_stop_and_say_how_to_copy_the_key(cluster):
    def start(node):
        return static(cluster, port, "ab".index(node), env=own_home(cluster, node))

    port = free_port()
    for node, agent in {node: start(node) for node in "ab"}.items():
        assert agent.wait() == 2
        path = key_file(cluster, node)
        assert copy_command(agent) == ["scp", f"127.0.0.1:{path}", str(path)]
    shutil.copy(key_file(cluster, "a"), key_file(cluster, "b"))
    start("a"), start("b")
    cluster.round(1)
    cluster.finish()


@pytest.mark.long
def test_a_caller_with_another_key_stops_no_job_that_has_begun_or_whose_key_is_older(cluster):
    own_home(cluster, "older")
    key_files.read_or_make(key_file(cluster, "older"))
    waiting = static(cluster, other_port := free_port(), 0, env=own_home(cluster, "older"))
    port = free_port()
    host = static(cluster, port, 0, env=own_home(cluster, "new"))
    host.says("joined job")
    static(cluster, port, 1, env=own_home(cluster, "new"))
    cluster.round(1)
    for one in (port, other_port):
        assert static(cluster, one, 1, env=own_home(cluster, "stranger")).wait() == 2
    time.sleep(PEERS_WAIT + 2)
    assert host.is_running and waiting.is_running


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
        time.sleep(1)  # Agents do not acknowledge a new membership.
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
    spare.says("cannot get a seat in job .*its snapshots need a different job key.*`scp ")
    cluster.start("another")
    until(lambda: [spare["node"] for spare in cluster.status()["spares"]] == ["another"])
    assert (cluster.status()["phase"], cluster.status()["restarts"]) == ("running", 0)
