"""A job with no checkpoint on disk survives the loss of a whole failure domain."""

import re
import signal

import pytest

from tests.support.cluster import until
from tests.support.processes import signal_all

pytestmark = pytest.mark.timeout(600)


@pytest.mark.long
def test_two_of_four_nodes_are_lost_together(training, cluster):
    training.prepare("--state", seats=4, warm_start=False)
    # The interface has another address than the agents, so that its use can be seen.
    cluster.flags = ["--local-addr", "127.0.0.2", "--snapshot-interface", "lo"]
    for seat, rack in enumerate("AABB"):  # The next seat would be a bad keeper for seat 2.
        cluster.start(f"node{seat}", "--node-rank", seat, "--failure-domain", rack).says("joined")
        # The first is the arbiter. If that died too, its successor would wait for the leases.
        until(lambda: cluster.status()["arbiter"], "an arbiter")
    training.ranks = training.next_round()
    for spare in ("spare0", "spare1"):
        cluster.start(spare, env={"PET_FAILURE_DOMAIN": "C"})
    until(lambda: len(cluster.status()["spares"]) == 2, "the spares")
    training.until_complete()
    peers = {c.raddr.ip for c in training.holder("node0").net_connections() if c.raddr}
    assert {ip.removeprefix("::ffff:") for ip in peers} == {"127.0.0.1"}

    signal_all([*cluster.on("node2").family(), *cluster.on("node3").family()], signal.SIGKILL)
    assert training.restarts() > 0
    assert [seat["failure_domain"] for seat in cluster.status()["seats"]] == list("AACC")
    assert re.search(r"node0 +127.0.0.2 +in A ", cluster.resilient("status")[1])
    training.ends_as_if_undisturbed()
    assert "more than half" not in cluster.on("node0").output
