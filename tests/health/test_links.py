"""Tests of the network, with real sockets and collectives. The chaos run has real bad links."""

import asyncio
import contextlib
import os
import sys

import pytest

from elastic_agent.health import links
from elastic_agent.health.links import TcpNetwork
from elastic_agent.monitor.readings import Transport
from rendezvous.agent_port import AgentPort
from rendezvous.records.nodes import Partner
from rendezvous.util.net import Ports
from tests.support.gpus import GLOO, GPU, STANDIN, long, on
from tests.support.observed import history, until_registered

NOWHERE = "224.0.0.1"  # The kernel refuses at once to connect to a multicast address.


@contextlib.asynccontextmanager
async def network(agent, workers=1):
    """Yield that agent's end, and the partner that it is to others."""
    async with AgentPort.open(Ports()) as port:
        with (end := TcpNetwork(agent, workers, port, "secret")).serving():
            yield end, Partner(agent=agent, address="127.0.0.1", port=port.number)


def test_a_call_passes_only_if_that_very_agent_sends_the_message_back():
    async def call(agent, address):
        async with network("a") as (ours, _), network("b") as (_, theirs):
            return await ours.call(theirs.replace(agent=agent, address=address))

    async def calls():
        return await asyncio.gather(
            call("b", "127.0.0.1"), call("c", "127.0.0.1"), call("b", NOWHERE)
        )

    passed, stranger, unreachable = asyncio.run(calls())
    assert (passed, stranger) == ("", "another program answers at 127.0.0.1")
    assert unreachable.startswith(f"connecting to {NOWHERE} failed")


def collectives(backend, **variables):
    """Each of two agents' results, with two workers each."""

    async def run(ours, agent, partner):
        shared = {"NCCL_HOSTID": agent, "NCCL_SOCKET_IFNAME": "lo", **variables.get(agent, {})}
        transports = {0: Transport(backend=backend, variables=shared | {"LOCAL_RANK": "0"})}
        return await ours.run_collectives(7, backend, [partner], transports)

    async def both():
        async with network("a", 2) as (a, at_a), network("b", 2) as (b, at_b):
            return await asyncio.gather(run(a, "a", at_b), run(b, "b", at_a))

    return asyncio.run(both())


@pytest.fixture
def backend(cluster, platform, monkeypatch):
    monkeypatch.setattr(os, "environ", cluster.env)
    return platform


@on(long(GLOO), STANDIN, GPU)
def test_a_collective_passes_over_a_sound_link(backend):
    assert collectives(backend) == [{"b": ""}, {"a": ""}]


@pytest.mark.nccl
def test_a_full_device_is_inconclusive_for_both_ends(standin, cluster, monkeypatch):
    monkeypatch.setattr(os, "environ", cluster.env)
    standin.order("full-3")
    assert collectives("nccl", b={"CUDA_VISIBLE_DEVICES": "3"}) == [{}, {}]


@on(STANDIN, GPU)
def test_two_agents_on_one_gpu_are_inconclusive(backend, cluster):
    cluster.env["CUDA_VISIBLE_DEVICES"] = "0"
    assert collectives(backend, b={"NCCL_HOSTID": "a"}) == [{}, {}]


# As with NCCL over sockets, a's collective ends first, and b's only if a lives on for a moment.
LAST_DATA_IS_LATE = """
import os, time, psutil, torch.distributed as dist
from elastic_agent.health import collective_test
all_reduce = dist.all_reduce
def with_late_data(values):
    all_reduce(values)
    dist.all_gather_object(pids := [0, 0], os.getpid())
    if dist.get_rank() == 1:
        time.sleep(1)
        psutil.Process(pids[0])
dist.all_reduce = with_late_data
collective_test.main()
"""


def test_the_end_that_finishes_its_collective_first_waits_for_the_other(monkeypatch):
    monkeypatch.setattr(links, "own_command", lambda _: [sys.executable, "-c", LAST_DATA_IS_LATE])
    assert collectives("gloo") == [{"b": ""}, {"a": ""}]


@on(STANDIN, GPU)
def test_a_collective_fails_over_a_link_that_only_nccl_uses(backend, cluster, request):
    if "STANDIN_DIR" in cluster.env:
        request.getfixturevalue("standin").order("drop")
    ours, theirs = collectives(backend, b={"NCCL_NET": "IB"})  # A test machine has no InfiniBand.
    assert ours["b"] and theirs["a"]


def cause_of_round(cluster, number):
    return history(cluster)["rounds"][number - 1]["cause"]


def test_a_seat_0_that_accepts_no_connections_is_excluded_and_its_reporters_are_not(cluster):
    cluster.size = 3
    cluster.opening("""
        if os.environ["MASTER_ADDR"] != "127.0.0.1" and RANK:
            sys.exit("torch.distributed.DistNetworkError: The client socket has timed out")
    """)
    bad = cluster.start("bad", "--local-addr", NOWHERE)
    until_registered(cluster, "bad")
    cluster.start_in_order("b", "c", "spare")
    assert bad.wait() == 200
    assert cluster.nodes(2) == ["spare", "b", "c"]
    cause = cause_of_round(cluster, 1)
    assert cause["node"] == "bad" and "links to b, c" in cause["error"]
    assert (cluster.status()["suspects"], cluster.status()["budget_used"]) == (["bad"], 1)
    cluster.finish()


ONLY_GLOO_FAILS = """
import os, torch.distributed as dist
if os.environ["PET_NODE_NAME"] == "c":
    os.environ["GLOO_SOCKET_IFNAME"] = "unplugged"
try:
    dist.init_process_group("gloo")
except RuntimeError:
    raise RuntimeError("Connection closed by peer") from None
"""


@pytest.mark.long
def test_the_second_unexplained_round_tests_with_the_variables_that_the_script_has_set(cluster):
    cluster.size, cluster.script = 3, [cluster.write("script.py", ONLY_GLOO_FAILS)]
    a, b, c = cluster.start_in_order("a", "b", "c")
    assert c.wait() == 200
    a.says("(?s)found nothing wrong.*round 2 has no clear culprit.*with a small collective")
    assert [agent.wait() for agent in (a, b, cluster.start("d"))] == [0, 0, 0]
    cause = cause_of_round(cluster, 2)
    assert cause["node"] == "c" and "links to a, b" in cause["error"]
