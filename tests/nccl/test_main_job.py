"""DDP on torch's own NCCL backend, with three agents, through each kind of fault."""

import os
import signal

import pytest

from tests.support.gpus import GPU, STANDIN, needs_concurrent_aborts, on
from tests.support.observed import ended_round, until_spare

SLEEP = "time.sleep(999)"
EVERYONE = range(4)
ONLY_ORIGINAL_BACKEND = [pytest.mark.both_backends, pytest.mark.exhaustive]  # in `make test-nccl`


def start(training, cluster, *flags):
    """Two seats of two workers, and a spare. The policy says nothing about hangs."""
    training.start("--backend", "nccl", *flags, seats=2, workers=2)
    cluster.start("spare")
    until_spare(cluster, "spare")
    training.until_warm()


def recovers(training, flags, *, at_fault, cause):
    """A plain script's ranks all get new processes. Of a recoverable one's, only those at fault."""
    training.recovers(replaced=EVERYONE if "--plain" in flags else at_fault)
    assert training.cause().items() >= cause.items()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            ["--plain", "--subgroups"], id="plain-subgroups", marks=pytest.mark.exhaustive
        ),
        pytest.param([], id="recoverable-world", marks=ONLY_ORIGINAL_BACKEND),
        pytest.param(["--plain"], id="plain-world", marks=pytest.mark.exhaustive),
        pytest.param(
            ["--subgroups"],
            id="recoverable-subgroups",
            marks=[pytest.mark.exhaustive, needs_concurrent_aborts],
        ),
    ],
)
@on(STANDIN, GPU)
def test_a_job_outlives_a_killed_worker_and_node_a_hang_and_a_broken_link(
    training, cluster, platform, flags
):
    start(training, cluster, *flags)
    os.kill(training.ranks[3].pid, signal.SIGKILL)
    recovers(training, flags, at_fault=[2, 3], cause={"kind": "crash", "rank": 3})
    assert training.ranks[3].node == "spare"

    cluster.on("node0").kill_node()
    recovers(training, flags, at_fault=[0, 1], cause={"kind": "node_lost", "node": "node0"})
    assert training.ranks[0].node == "node1"

    training.shorten_timeouts(3)
    training.order(2, "subgroup" if "--subgroups" in flags else "collective", SLEEP)
    recovers(training, flags, at_fault=[2], cause={"kind": "hang", "rank": 2})

    if "STANDIN_DIR" in cluster.env:  # A test cannot break a real link.
        (cluster.folder / "standin" / "cut").touch()
        cause = ended_round(cluster, 4)["cause"]
        assert "remote process exited or there was a network" in cause["text"]
        recovers(training, flags, at_fault=[cause["rank"]], cause={"kind": "crash"})
    training.ends_as_if_undisturbed()
    assert not any("is blind" in agent.output for agent in cluster.agents)
