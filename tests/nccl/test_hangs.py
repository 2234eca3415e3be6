"""Collectives that never end. One job meets several kinds, each in a round of its own."""

import json
import re
from pathlib import Path

import pytest

from elastic_agent.runtime.recovery.nccl import WATCHDOG
from tests.support.gpus import GPU, STANDIN, on
from tests.support.observed import ended_round, history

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
        ended_round(cluster, number + 1)
    assert agent.wait() == 0
    ended = cluster.journal("ended")
    if cluster.env.get(WATCHDOG) == "1":  # Its abort lets a rank run to the end on garbage.
        ended = [entry for entry in ended if entry.round > len(faults)]
    assert [entry.is_right for entry in ended] == [True] * 3
    rounds = history(cluster)["rounds"]
    return [entry["cause"] for entry in rounds[:-1]]


def culprits(found):
    return [(cause["rank"], cause["error"]) if cause["node"] else None for cause in found]


def processes_of(cluster, rank):
    return [entry.pid for entry in cluster.journal("entered") if entry.rank == rank]


@pytest.mark.both_backends
@on(STANDIN, GPU)
def test_the_rank_that_holds_the_others_up_is_named_however_far_each_cpu_has_run(cluster, platform):
    faults = [("stall", []), ("stall", [0]), ("stall", [1]), ("sleep", [0]), ("freeze", [])]
    assert culprits(causes(cluster, faults, timeouts={"hang": 5})) == [
        *[(1, STUCK)] * 3,
        (1, AWAITED),
        (1, "its process was stopped"),
    ]


@pytest.mark.both_backends
@on(STANDIN, GPU)
def test_by_default_the_groups_timeout_ends_the_round_and_names_the_same_rank(cluster, platform):
    found = causes(cluster, [("stall", [0]), ("sleep", [])], "--timeout", 3)
    assert culprits(found) == [(1, STUCK), (1, AWAITED)]


@pytest.mark.both_backends
@on(STANDIN, GPU)
def test_ranks_that_wait_in_torch_save_are_not_blamed_and_save_no_garbage(cluster, platform):
    """`torch.save` holds the GIL while it waits for the GPU, so their probes cannot answer."""
    [cause] = causes(cluster, [("sleep", [0, 2])], "--save", "--timeout", 3)
    assert cause["rank"] == 1
    assert "SIGABRT" not in cluster.on("a").output  # The agent has not waited for the watchdog.


@on(STANDIN, GPU)
def test_a_stuck_gpu_is_named_although_the_watchdogs_abort_has_freed_the_others(cluster, platform):
    cluster.env[WATCHDOG] = "1"  # as in many launch scripts
    assert culprits(causes(cluster, [("stall", [0])], "--timeout", 3)) == [(1, STUCK)]


@pytest.mark.nccl
def test_ranks_that_wait_for_lost_data_or_in_a_cuda_graph_are_not_blamed(cluster, standin):
    found = causes(cluster, [("drop", [0]), ("graph", [0])], timeouts={"hang": 5})
    assert culprits(found) == [None, (1, AWAITED)]


@pytest.mark.nccl
def test_with_one_connection_to_the_gpu_timing_is_off_and_no_gpu_is_called_stuck(cluster, standin):
    faults = [("stall", [0]), ("sleep", [0])]
    found = causes(cluster, faults, "--one-connection", timeouts={"hang": 5})
    assert culprits(found) == [None, (1, AWAITED)]
    assert {entry.timing for entry in cluster.journal("entered")} == {None}


@pytest.mark.nccl
@pytest.mark.both_backends
@pytest.mark.exhaustive
def test_the_new_backend_is_read_where_it_is_opt_in(cluster, standin):
    cluster.env["TORCH_DIST_USE_NCCL2"] = "1"
    stuck, broken = causes(cluster, [("stall", [0]), ("cut", [])], "--state", timeouts={"hang": 5})
    assert culprits([stuck]) == [(1, STUCK)]
    assert "remote process exited or there was a network error" in broken["error"]
    assert "blind" not in cluster.on("a").output


@pytest.mark.parametrize("hang", ["auto", pytest.param("never", marks=pytest.mark.exhaustive)])
@on(STANDIN, GPU)
def test_a_recoverable_job_is_restarted_at_its_groups_timeout(cluster, platform, hang):
    faults = [("sleep", []), ("stall", [0])] if hang == "auto" else [("sleep", [])]
    found = causes(cluster, faults, "--recoverable", "--timeout", 3, timeouts={"hang": hang})
    assert culprits(found) == [(1, AWAITED), (1, STUCK)][: len(faults)]
    assert len({*processes_of(cluster, 0)}) == len({*processes_of(cluster, 2)}) == 1
    first = history(cluster)["rounds"][0]
    assert first["phases"]["notice"] >= 3


@pytest.mark.nccl
def test_an_error_of_nccls_ends_a_recoverable_round_and_the_others_unwind_in_time(cluster, standin):
    rule = {"name": "network", "when": {"stderr": "remote process exited"}, "action": "restart"}
    [cause] = causes(cluster, [("cut", [])], "--recoverable", rules=[rule])
    assert re.match(r"(NCCL error|nccl hit async error on rank .): remote process", cause["error"])
    assert ended_round(cluster, 1)["rule"] == "network"
    kept = [rank for rank in range(3) if len({*processes_of(cluster, rank)}) == 1]
    assert kept == [rank for rank in range(3) if rank != cause["rank"]]


@pytest.mark.nccl
def test_with_hang_never_a_plain_script_is_left_to_nccls_watchdog(cluster, standin):
    cluster.env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1500"  # It then waits for 6 s, not 60.
    [cause] = causes(cluster, [("cut", [])], timeouts={"hang": "never"})
    assert cause["signal"] == 6


@pytest.mark.nccl
@pytest.mark.both_backends
def test_garbage_from_the_watchdogs_abort_gets_into_no_snapshot(cluster, standin):
    """The CPU has ordered the copy before the abort, and the process lives on after it."""
    cluster.env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    cluster.env[WATCHDOG] = "2"  # It aborts, and ends no process.
    causes(cluster, [("cut", [])], "--state")
    [step] = {entry.step for entry in cluster.journal("entered") if entry.round == 2}
    assert 0 < step <= 5
