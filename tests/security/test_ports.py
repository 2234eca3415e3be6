"""Every port of a default job refuses whoever is not its owner, and there are few of them."""

import contextlib
import os
import signal
import socket

import pytest

from examples.local_etcd import free_port
from tests.support.cluster import PUPPET, until
from tests.support.etcd import stored
from tests.support.ports import AGENT, ETCD, SNAPSHOTS, check_that_only_the_owner_gets_in, listening
from tests.support.training import COUNTER


def test_another_user_is_refused_at_each_port_also_after_a_takeover(cluster, training):
    port, allowed = free_port(), range(first := free_port(), first + 15)
    cluster.endpoint, cluster.job_id = f"127.0.0.1:{port}", "default"
    cluster.policy(warm_start=False, placement={"reuse_after": 0})
    line = ["--agent", "resilient", "--nnodes", 2, "--master-addr", "127.0.0.1"]
    line += ["--master-port", port, "--rdzv-conf", f"ports={allowed[0]}-{allowed[-1]}"]
    a, b, spare = (
        cluster.torchrun(*line, "--node-rank", rank, COUNTER, node=node)
        for rank, node in enumerate("abs")
    )
    training.ranks = training.next_round()
    spare.says("is a spare")
    reached = check_that_only_the_owner_gets_in(cluster)
    assert reached == [*[AGENT] * 3, ETCD, *[SNAPSHOTS] * 2]
    assert {address.port for address in listening(cluster)} <= {port, *allowed}

    training.until_complete()
    a.kill_node()
    assert training.restarts() > 0
    assert "takes it over" in b.output + spare.output
    until(lambda: cluster.resilient("status")[0] == 0, "the job's port to be forwarded")
    reached = check_that_only_the_owner_gets_in(cluster)
    assert reached == [*[AGENT] * 2, *[ETCD] * 2, *[SNAPSHOTS] * 2]
    assert {address.port for address in listening(cluster)} <= {port, *allowed}
    assert cluster.status()["restarts"] == 1


@pytest.mark.long
def test_an_open_external_etcd_holds_nothing_that_opens_a_port(cluster, training, home):
    training.start(script=COUNTER, warm_start=False)
    reached = check_that_only_the_owner_gets_in(cluster)
    assert reached == [*[AGENT] * 2, *[SNAPSHOTS] * 2]
    values = b"".join(entry.value for entry in stored(cluster).values())
    key = (home / ".torchrun-resilient" / "key").read_bytes().strip()
    assert b'"secret"' not in values and key not in values


def test_a_standalone_job_listens_only_on_loopback_and_needs_no_key(cluster, training):
    cluster.size, cluster.workers = 1, 2
    home = cluster.folder / "home"
    home.mkdir()
    line = ["--agent", "resilient", "--standalone", "--nproc-per-node", 2, COUNTER]
    cluster.torchrun(*line, env={"HOME": str(home)})
    training.next_round()
    assert [address.ip for address in listening(cluster)] == ["127.0.0.1"] * 2
    assert not list(home.glob(".torchrun-resilient*"))


@pytest.mark.long
def test_a_stranger_on_the_sockets_for_the_workers_gets_nothing_and_changes_nothing(cluster):
    cluster.size = 1
    agent = cluster.start("a")
    [worker] = cluster.round(1)
    names = {one.laddr for one in agent.process.net_connections("unix") if one.laddr}
    assert len(names) >= 2
    for name in names:
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            with socket.socket(socket.AF_UNIX, kind) as connection:
                if connection.connect_ex(name.replace("@", "\0", 1)) == 0:
                    connection.sendall(b'["guess",0,"listen"] \n')
                    assert connection.recv(1) == b""
    [member] = (entry for key, entry in stored(cluster).items() if key.startswith("members/"))
    assert b'"snapshot_port":0' in member.value, "the job would count as one with snapshots"
    os.kill(worker.pid, signal.SIGKILL)
    cluster.round(2)
    cluster.finish()


def test_a_range_with_no_free_port_is_named(cluster):
    first = free_port()
    cluster.conf, cluster.script = f"ports={first}-{first + 4}", [PUPPET]
    with contextlib.ExitStack() as stack:
        for port in range(first, first + 5):
            with contextlib.suppress(OSError):
                stack.enter_context(socket.create_server(("", port)))
        agent = cluster.start("a")
        assert agent.wait() == 2
    agent.says(f"no port from {first} to {first + 4} is free. Widen --rdzv-conf ports=")
