"""`ResilientAgent` from Python, addresses, and CPU limits."""

import socket
import sys

import pytest

from elastic_agent.launch.argument_checks import cpu_quotas
from examples.local_etcd import LocalEtcd
from tests.support.cluster import PUPPET

PROGRAM = """
import os, sys
from torch.distributed.elastic.agent.server import ElasticAgent, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry
from elastic_agent import ResilientAgent, RestartPolicy

def square(offset):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
        raise ValueError("the first time")
    return int(os.environ["RANK"]) ** 2 + offset

def run(job_id, policy):
    parameters = RendezvousParameters("etcd-v3", sys.argv[1], job_id, 1, 1)
    handler = registry.get_rendezvous_handler(parameters)
    spec = WorkerSpec("r", 2, handler, entrypoint=square, args=(10,))
    agent = ResilientAgent(spec, restart_policy=policy)
    assert isinstance(agent, ElasticAgent)
    return agent, agent.run()

if __name__ == "__main__":
    agent, result = run(sys.argv[2], RestartPolicy(max_restarts=1))
    assert result.return_values == {0: 10, 1: 11} and not result.is_failed()
    assert agent.get_worker_group().state == WorkerState.SUCCEEDED
    _, result = run(sys.argv[2] + "b", RestartPolicy(max_restarts=0))
    assert list(result.failures) == [1] and "the first time" in result.failures[1].message
"""
TWO_GROUPS = """
import os, torch, torch.distributed as dist
for again in range(2):
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    assert total == 2
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
    dist.destroy_process_group()
"""


def test_it_is_an_elastic_agent_that_returns_values_and_failures(cluster):
    program = cluster.write("program.py", PROGRAM)
    assert cluster.execute(sys.executable, program, cluster.endpoint, cluster.job_id).wait() == 0


def test_over_ipv6_a_script_can_make_its_group_again_after_a_restart(cluster, tmp_path):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    with LocalEtcd(tmp_path / "six", host="[::1]") as etcd:
        cluster.endpoint, cluster.script = etcd.endpoint, [cluster.write("twice.py", TWO_GROUPS)]
        agents = [cluster.start(node, "--local-addr", "::1") for node in "ab"]
        assert [agent.wait() for agent in agents] == [0, 0]
        assert cluster.status()["restarts"] == 1


def test_the_advertised_port_is_held_at_an_address_that_needs_no_name(cluster):
    line = ["--agent", "resilient", "--rdzv-backend", "etcd", *cluster.job_flags, PUPPET]
    cluster.size = 1
    cluster.torchrun(*line)
    address, _, port = cluster.round(1)[0].master.rpartition(":")
    socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("", int(port)))


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, [2]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        (
            "2:cpu,cpuacct:/hidden",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_auto_counts_a_containers_cpu_limit(tmp_path, membership, files, quotas):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path, tmp_path / "cgroup")) == quotas
