"""What the agents' memory keeps, with no disk to fall back on."""

import os
import re
import signal

import pytest

from tests.support.cluster import until
from tests.support.training import COUNTER, checkpoints

SELDOM = ["--overhead", 1e-5]
# Rank 0 gives both orders, since no rank can begin a step without it. The barrier lets each take
# its own before one fails: an order that was left over would fail the next round too.
FAIL_TOGETHER = """
for rank in (0, 1):
    with open(f"orders/{rank}-step{progress['steps']}", "w") as order:
        order.write("dist.barrier(); raise OSError('away')")
"""


def start(training, *flags, **options):
    training.start(*flags, script=COUNTER, warm_start=False, **options)


def snapshots(cluster, rank, round_=1):
    return [e.step for e in cluster.journal("snapshot") if (e.rank, e.round) == (rank, round_)]


@pytest.mark.parametrize("ending", [pytest.param("exit", marks=pytest.mark.long), "return"])
def test_an_error_on_all_ranks_before_the_first_save_costs_only_a_few_steps(training, ending):
    flags = ["--checkpoint-dir", "ckpt", "--save-every", 10**6, "--ending", ending]
    start(training, *flags, seats=1, workers=2)
    training.until_complete()
    complete = snapshots(training.cluster, 0)[-2]
    training.order(0, "pause", FAIL_TOGETHER)
    assert training.restarts() >= complete > 0


def test_ranks_take_snapshots_at_the_same_steps_and_a_spare_gets_the_copy(training, cluster):
    start(training, seats=3)
    cluster.start("spare")
    until(lambda: cluster.status()["spares"], "a spare")
    until(lambda: len(snapshots(cluster, 0)) > 8)
    cluster.on("node0").kill_node()
    first, *others = (snapshots(cluster, rank) for rank in range(3))
    assert training.restarts() >= first[-2]
    assert others[0][:8] == others[1][:8] == first[:8] != list(range(8))
    assert training.ranks[0].node == "spare"
    cluster.finish()


def test_the_only_seat_takes_its_state_along_to_a_spare(training, cluster):
    start(training, seats=1, workers=2)
    cluster.start("spare")
    until(lambda: cluster.status()["spares"], "a spare")
    training.until_complete()
    os.kill(training.ranks[1].pid, signal.SIGKILL)
    assert training.restarts() > 0
    assert training.ranks[0].node == "spare"
    cluster.finish()


def test_a_planned_stop_loses_no_step_and_neither_does_the_end(training, cluster):
    folder = cluster.folder / "ckpt"
    start(training, *SELDOM, "--checkpoint-dir", folder, "--save-every", 10**6)
    cluster.start("spare")
    until(lambda: cluster.status()["spares"], "a spare")
    for round_, order in enumerate([["restart"], ["drain", "node1"]], start=1):
        assert cluster.resilient(*order)[0] == 0
        step = training.restarts()
        # The workers are signalled inside their last commit, before they can note it.
        assert step == snapshots(cluster, 0, round_)[-1] == training.committed(round_) + 1
        assert checkpoints(folder)[-1] == step
    assert "lost" not in cluster.on("node0").output
    cluster.finish(cluster.on("node0"), cluster.on("spare"))
    assert checkpoints(folder)[-1] == training.committed()


@pytest.mark.long
def test_a_script_that_fails_after_its_loop_has_no_snapshot_of_its_exit(training, cluster):
    start(training, *SELDOM, "--checkpoint-dir", "ckpt", "--save-every", 10**6, seats=1)
    training.order(0, "end", "progress['same'] += 7; raise SystemExit(3)")
    cluster.finish()
    assert cluster.status()["restarts"] == 1
    assert "the state is wrong" not in cluster.on("node0").output


def test_a_state_that_does_not_fit_is_refused_at_once_with_its_size(training, cluster):
    training.prepare(script=COUNTER, seats=1, warm_start=False)
    training.order(0, "start", "progress['huge'] = torch.zeros(1).expand(2**43)")
    agent = cluster.start("a")
    assert agent.wait() == 1
    assert re.search(
        r"two snapshots would take 65536 GiB more, and .* has [\d.]+ .iB",
        cluster.status()["reason"],
    )
    assert cluster.status()["restarts"] == 0


TWO_PHASES = """
import os, elastic_agent

for phase, steps in (("first", 3), ("second", 5)):
    state, progress = elastic_agent.State(overhead=None), {}
    first = state.restore(progress=progress)
    print(f"the {phase} has {progress} at {first}", flush=True)
    for step in range(first, steps):
        if (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, "0"):
            os._exit(1)
        progress["phase"] = phase
        state.commit(step + 1)
"""


@pytest.mark.long
def test_one_state_is_never_given_the_snapshots_of_another(cluster):
    cluster.size, cluster.script = 1, [cluster.write("phases.py", TWO_PHASES)]
    cluster.policy(warm_start=False)
    agent = cluster.start("a")
    assert agent.wait() == 1
    assert re.findall("the (first|second) has (.*)", agent.output) == [
        ("first", "{} at 0"),
        ("second", "{} at 0"),
    ]
    assert re.search("round 2 ended: .*StateLostError", cluster.status()["reason"])
