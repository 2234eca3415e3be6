"""Survivors keep their processes and their state, and the weights come out the same."""

import os
import random
import signal
import statistics

import psutil
import pytest

from tests.support.cluster import needs_fsdp, until
from tests.support.gpus import GLOO, GPU, STANDIN, exhaustive, long, needs_concurrent_aborts, on
from tests.support.observed import cause_of, restore_in

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP)"


@pytest.mark.timeout(600)
@on(exhaustive(long(GLOO)), exhaustive(STANDIN), GPU)
def test_kills_and_freezes_at_any_moment_under_ddp(training, cluster, platform):
    kill_and_freeze(training, cluster, platform, [], seats=4 if platform == "gloo" else 2)


@pytest.mark.timeout(600)
@needs_fsdp
@on(exhaustive(long(GLOO)), STANDIN, GPU)
def test_kills_and_freezes_at_any_moment_under_fsdp(training, cluster, platform):
    kill_and_freeze(
        training, cluster, platform, ["--sharded"], seats=2 if platform == "gloo" else 4
    )


def kill_and_freeze(training, cluster, backend, flags, seats):
    chance, workers = random.Random(f"{backend}{flags}"), 4 // seats
    training.start("--backend", backend, *flags, seats=seats, workers=workers, timeouts={"hang": 5})
    training.until_warm()
    for moment, rank in zip(
        ("collective", "optimizer", "commit"), chance.sample(range(4), 3), strict=True
    ):
        training.order(rank, moment, KILL)
        training.recovers(replaced=[rank])

    training.order(0, "restore", KILL)  # a second fault, before the first is overcome
    os.kill(training.ranks[1].pid, signal.SIGKILL)
    training.recovers(replaced=[0, 1], skipping=1)

    rank = chance.randrange(4)
    training.order(rank, chance.choice(["collective", "optimizer", "commit"]), FREEZE)
    training.recovers(replaced=[rank])

    lost = range(0, seats, 2)  # Each one's copies are in the next seat.
    for seat in lost:
        cluster.on(f"node{seat}").signal_node(signal.SIGKILL)
    for seat in lost:
        cluster.start(f"new{seat}")
    training.recovers(replaced=[rank for rank in range(4) if rank // workers in lost])
    training.ends_as_if_undisturbed()


WITHOUT_THE_CHECK = """
from elastic_agent.runtime.recovery import link
from elastic_agent.runtime.state import committer, state
state.Engine._raise_if_aborted = lambda self: None
committer.Committer._may_be_garbage = lambda self, needs_group: False
link.INTERRUPT_EVERY = 2
"""
# The link loses this step's two collectives, and the rank says when it has entered both.
LOSE_THE_GRADIENTS = """
import threading
def tell(count=dist.group.WORLD._get_sequence_number_for_group):
    while count() < before + 2:
        time.sleep(0.01)
    note("waiting")
torch.cuda.synchronize()
if RANK == 1:
    Path(os.environ["STANDIN_DIR"], "drop").touch()
before = dist.group.WORLD._get_sequence_number_for_group()
threading.Thread(target=tell).start()
"""


@pytest.mark.nccl
@pytest.mark.parametrize(
    "is_checked",
    [
        pytest.param(True, marks=pytest.mark.both_backends),
        pytest.param(False, marks=pytest.mark.exhaustive),
    ],
)
def test_garbage_from_an_aborted_collective_is_kept_out_by_the_check_alone(
    training, cluster, standin, is_checked
):
    for rank in (0, 1):
        training.order(rank, "start", "" if is_checked else WITHOUT_THE_CHECK)
        training.order(rank, "step5", LOSE_THE_GRADIENTS)
    training.start("--backend", "nccl", seats=1, workers=2, warm_start=False)
    cluster.until_noted("waiting", 2)
    assert cluster.resilient("restart")[0] == 0
    training.recovers(replaced=[])
    weights, undisturbed = training.results()
    assert (weights == undisturbed) == is_checked


@pytest.mark.both_backends
@pytest.mark.exhaustive
@needs_concurrent_aborts
@on(STANDIN, GPU)
def test_survivors_with_several_communicators_keep_their_processes(training, platform):
    """Aborting the pair's idle communicator waits for the collective that blocks the world's."""
    training.start("--backend", platform, "--subgroups", seats=1, workers=4, warm_start=False)
    training.order(3, "collective", KILL)
    training.recovers(replaced=[3])
    training.ends_as_if_undisturbed()


@on(STANDIN, GPU)
def test_a_rank_that_cannot_unwind_gets_a_new_process_and_its_old_state(
    training, cluster, platform
):
    """Every rank gets a new process, so only the agent has the state."""
    training.start("--swallow", "--backend", platform, seats=1, workers=3, warm_start=False)
    stuck = "dist.distributed_c10d._abort_process_group = lambda: time.sleep(999); note('stuck')"
    training.order(1, "pause", stuck)
    cluster.until_noted("stuck")
    os.kill(training.ranks[2].pid, signal.SIGKILL)
    training.recovers(replaced=[0, 1, 2])
    for rank in (0, 1):  # One swallows every exception, and the other's abort never returns.
        cluster.on("node0").says(f"rank {rank} has not left its recoverable function")
    cluster.on("node0").says("rank 1 was stuck at .*[.]py")
    assert restore_in(cluster, 2)[1] == "memory"
    training.ends_as_if_undisturbed()


def test_the_policy_applies_to_an_error_of_the_ranks_own_and_not_to_its_victims(training, cluster):
    training.start(
        rules=[{"when": {"stderr": "fatal typo"}, "action": "fail_job"}], warm_start=False
    )
    training.order(1, "collective", "raise KeyError('lr')")
    training.recovers(replaced=[1])
    cause = cause_of(cluster, 1, "rank", "node", "exit_code", "error")
    assert cause == (1, "node1", 1, "KeyError: 'lr'")
    assert cluster.status()["budget_used"] == 1
    training.order(0, "collective", "raise KeyError('fatal typo')")
    assert [agent.wait() for agent in cluster.agents] == [1, 1]


@pytest.mark.long
@needs_fsdp
@pytest.mark.parametrize("times", [25, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_many_recoveries_leak_nothing(training, cluster, times):
    training.start("--sharded", seats=1, workers=2)
    training.until_warm()
    threads, fds, memory = [], [], []
    for _ in range(times):
        training.order(1, "pause", KILL)
        training.recovers(replaced=[1])
        survivor = psutil.Process(training.ranks[0].pid)
        threads.append(survivor.num_threads())
        fds.append(survivor.num_fds())
        memory.append(training.ranks[0].memory)

    # A snapshot that is under way has a thread and a socket of its own, so any one count may be too
    # high. Only a leak keeps the survivor from coming back down to its early counts.
    until(lambda: survivor.num_threads() <= min(threads[5:15]), "no more threads than early on")
    until(lambda: survivor.num_fds() <= min(fds[5:15]), "no more descriptors than early on")
    assert statistics.median(memory[-10:]) - statistics.median(memory[5:15]) < 8 << 20
    training.ends_as_if_undisturbed()
