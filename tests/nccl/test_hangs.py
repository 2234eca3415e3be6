"""Collectives that never end. One job meets several kinds, each in a round of its own."""

import json
from pathlib import Path

import pytest

from elastic_agent import JobClient
from tests.support.gpus import GPU, STANDIN, on

AHEAD = Path(__file__).with_name("ahead.py")
STUCK = "its GPU was stuck, and had not reached the next collective"
AWAITED = "the others waited for it in a collective"

pytestmark = pytest.mark.timeout(600)


def causes(cluster, faults, *flags, **policy):
    """Run three ranks through `faults` to the right result. Return the cause of each restart."""
    cluster.size, cluster.workers, cluster.script = 1, 3, [AHEAD, json.dumps(faults), *flags]
    cluster.policy(max_restarts=len(faults), **policy)
    agent = cluster.start("a")
    for number in range(len(faults)):
        agent.says(f"round {number + 1} ended")
    assert agent.wait() == 0
    assert [entry.is_right for entry in cluster.journal("ended")] == [True] * 3
    rounds = JobClient(cluster.endpoint, cluster.job_id).history()["rounds"]
    return [entry["cause"] for entry in rounds[:-1]]


def culprits(found):
    return [(cause["rank"], cause["error"]) if cause["node"] else None for cause in found]


def processes_of(cluster, rank):
    return [entry.pid for entry in cluster.journal("entered") if entry.rank == rank]


@on(STANDIN, GPU)
def test_the_rank_that_holds_the_others_up_is_named_however_far_each_cpu_has_run(cluster, platform):
    faults = [("stall", []), ("stall", [0]), ("stall", [1]), ("sleep", [0]), ("freeze", [])]
    assert culprits(causes(cluster, faults, timeouts={"hang": 5})) == [
        *[(1, STUCK)] * 3,
        (1, AWAITED),
        (1, "its process was stopped"),
    ]


@on(STANDIN, GPU)
def test_by_default_the_groups_timeout_ends_the_round_and_names_the_same_rank(cluster, platform):
    found = causes(cluster, [("stall", [0]), ("sleep", [])], "--timeout", 3)
    assert culprits(found) == [(1, STUCK), (1, AWAITED)]


@pytest.mark.nccl
def test_a_link_that_drops_everything_is_not_the_fault_of_the_rank_that_logs(cluster, standin):
    assert culprits(causes(cluster, [("drop", [0])], timeouts={"hang": 5})) == [None]


@pytest.mark.nccl
def test_without_events_at_the_starts_a_stuck_gpu_gets_nobody_blamed(cluster, standin):
    cluster.env["TORCH_NCCL_ENABLE_TIMING"] = "0"
    found = causes(cluster, [("stall", [0]), ("sleep", [0])], timeouts={"hang": 5})
    assert culprits(found) == [None, (1, AWAITED)]


@pytest.mark.parametrize("hang", ["auto", "never"])
@on(STANDIN, GPU)
def test_a_recoverable_job_is_restarted_at_its_groups_timeout(cluster, platform, hang):
    faults = [("sleep", []), ("stall", [0])] if hang == "auto" else [("sleep", [])]
    found = causes(cluster, faults, "--recoverable", "--timeout", 3, timeouts={"hang": hang})
    assert culprits(found) == [(1, AWAITED), (1, STUCK)][: len(faults)]
    assert len({*processes_of(cluster, 0)}) == len({*processes_of(cluster, 2)}) == 1
    first = JobClient(cluster.endpoint, cluster.job_id).history()["rounds"][0]
    assert first["phases"]["notice"] >= 3


@pytest.mark.nccl
def test_an_error_of_nccls_ends_a_recoverable_round_and_the_others_unwind_in_time(cluster, standin):
    rule = {"name": "network", "when": {"stderr": "ncclRemoteError"}, "action": "restart"}
    [cause] = causes(cluster, [("cut", [])], "--recoverable", rules=[rule])
    assert cause["error"].startswith("NCCL error: remote process exited or there was a network")
    assert "by rule 'network'" in cluster.on("a").output
    kept = [rank for rank in range(3) if len({*processes_of(cluster, rank)}) == 1]
    assert kept == [rank for rank in range(3) if rank != cause["rank"]]


@pytest.mark.nccl
def test_with_hang_never_a_plain_script_is_left_to_nccls_watchdog(cluster, standin):
    cluster.env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1500"  # It then waits for 6 s, not 60.
    cluster.env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"  # With 1, garbage races the exit.
    [cause] = causes(cluster, [("cut", [])], timeouts={"hang": "never"})
    assert cause["signal"] == 6


@pytest.mark.nccl
def test_garbage_from_the_watchdogs_abort_gets_into_no_snapshot(cluster, standin):
    """The CPU has ordered the copy before the abort, and the process lives on after it."""
    cluster.env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    cluster.env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # It aborts, and ends no process.
    causes(cluster, [("cut", [])], "--state")
    [step] = {entry.step for entry in cluster.journal("entered") if entry.round == 2}
    assert 0 < step <= 5
