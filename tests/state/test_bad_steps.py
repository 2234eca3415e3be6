"""Bad steps with real processes. The simulation has the other orders of events."""

import json
from pathlib import Path

import pytest

from tests.support.cluster import needs_fsdp, until
from tests.support.gpus import GLOO, GPU, STANDIN, exhaustive, long, on
from tests.support.observed import history
from tests.support.training import checkpoints

SCRIPT = Path(__file__).parents[1] / "support" / "wrong_steps.py"
DDP, FSDP = pytest.param([], id="ddp"), pytest.param(["--sharded"], id="fsdp", marks=needs_fsdp)


def start(cluster, faults, *flags, seats=2, spares=0, options=None, **policy):
    cluster.write("faults.json", json.dumps(faults))
    options = {"checkpoint_dir": "ckpt", "save_every": 10} | (options or {})
    cluster.size, cluster.script = seats, [SCRIPT, "--options", json.dumps(options), *flags]
    cluster.policy(**policy)
    return cluster.start_in_order(*(f"node{number}" for number in range(seats + spares)))


def verdicts(cluster):
    events = (e for e in history(cluster)["events"] if e["type"] == "bad_step" and "verdict" in e)
    return [(e["verdict"], e["step"], e.get("rank"), e.get("node")) for e in events]


def excluded(cluster):
    return [one["node"] for one in cluster.status()["excluded"]]


def ends_exactly(cluster, *agents):
    cluster.finish(*agents)
    ended = cluster.journal("ended")
    assert len(ended) == cluster.size
    assert [one.weights for one in ended] == [one.undisturbed for one in ended]
    assert cluster.status()["budget_used"] == 0
    assert "inexact" not in [entry["resumed"] for entry in history(cluster)["rounds"]]


def case(platform, layout):
    marks, name = [*platform.marks, *layout.marks], f"{layout.id}-{platform.values[0]}"
    return pytest.param(*platform.values, *layout.values, marks=marks, id=name)


@pytest.mark.parametrize(
    ("platform", "flags"),
    [
        *(case(long(GLOO), DDP), case(exhaustive(long(GLOO)), FSDP)),
        *(case(exhaustive(STANDIN), DDP), case(STANDIN, FSDP)),
        *(case(GPU, DDP), case(GPU, FSDP)),
    ],
    indirect=["platform"],
)
def test_a_transient_nan_a_bad_node_and_a_bad_batch_each_get_their_verdict(
    cluster, platform, flags
):
    faults = [
        {"kind": "gradient", "step": 8, "rank": 0, "once": True},
        {"kind": "loss", "step": 17, "node": "node1"},
        {"kind": "batch", "step": 26, "rank": 0},
    ]
    flags = [*flags, "--backend", platform, "--omit", "26"]
    first, _, spare = start(cluster, faults, *flags, spares=1, bad_steps={"action": "skip"})
    # On a busy machine, the seven rounds take longer than one wait may.
    first.says("so the fault was transient")
    first.says("has a hardware fault")
    ends_exactly(cluster, first, spare)
    assert verdicts(cluster) == [
        ("transient", 8, 0, "node0"),
        ("hardware", 17, 1, "node1"),
        ("data_or_model", 26, 0, "node2"),  # With no spare left, the seats were swapped.
    ]
    assert excluded(cluster) == ["node1"]
    [transient] = [e for e in history(cluster)["events"] if e.get("verdict") == "transient"]
    assert "node0 gets a strike" in transient["message"]


def test_a_nan_that_repeats_fails_the_job_with_the_last_good_step_saved(cluster):
    faults = [{"kind": "loss", "step": 25}]
    [agent] = start(cluster, faults, "--checks-every", "10", seats=1)
    assert agent.wait() == 1
    assert verdicts(cluster) == [("unknown", 25, 0, "node0")]
    assert checkpoints(cluster.folder / "ckpt")[-1] == 24
    assert "step 25 went wrong on rank 0 (node0): the loss is not finite" in agent.output


@pytest.mark.long
def test_an_error_from_a_spoilt_snapshot_is_cured_by_a_checkpoint(cluster):
    faults = [{"kind": "notes", "step": 24, "once": True}]
    start(cluster, faults, "--checks-every", "10", seats=1, options={"overhead": None})
    ends_exactly(cluster)
    assert [entry.step for entry in cluster.journal("entered")] == [0, 29, 28, 20]
    assert verdicts(cluster) == [("transient", 30, 0, "node0")]


@on(long(GLOO), GPU)
def test_a_replica_with_a_flipped_bit_is_outvoted(cluster, platform):
    faults = [{"kind": "flip", "step": 15, "rank": 1, "once": True}]
    agents = start(cluster, faults, "--recoverable", "--backend", platform, seats=3, spares=1)
    ends_exactly(cluster, *agents[:1], *agents[2:])
    assert verdicts(cluster) == [("hardware", 15, 1, "node1")]
    assert excluded(cluster) == ["node1"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "seats", "verdict"),
    [
        pytest.param([], 2, ("unknown", 40, None, None), id="two replicas"),
        pytest.param(
            ["--sharded", "--hybrid"],
            3,
            ("hardware", 40, 1, "node1"),
            id="Replicate placement",
            marks=[needs_fsdp, pytest.mark.exhaustive],
        ),
    ],
)
def test_a_bit_that_flips_after_the_last_snapshot_is_noticed(cluster, flags, seats, verdict):
    faults = [{"kind": "flip", "step": 40, "rank": 1, "once": True}]
    agents = start(
        cluster, faults, *flags, seats=seats, spares=seats - 2, options={"save_every": 99}
    )
    ends_exactly(cluster, *(agent for agent in agents if agent.node != verdict[3]))
    assert verdicts(cluster) == [verdict]


@pytest.mark.long
@pytest.mark.exhaustive
def test_replicas_that_differ_by_design_cost_no_restart(cluster):
    first, *_ = start(cluster, [], "--local-sgd", seats=3)
    ends_exactly(cluster)
    assert cluster.status()["restarts"] == 0
    assert first.output.count("no longer compared") == 1


@pytest.mark.long
def test_a_rollback_sets_newer_checkpoints_aside_and_skips_updates(cluster):
    cluster.write("hold", "45")
    options = {"overhead": None, "keep": 2, "keep_every": 20, "save_every": 5}
    start(cluster, [], "--steps", "50", "--omit", "21", "22", "23", options=options)
    folder = cluster.folder / "ckpt"
    refusal = "It keeps these steps: 20, 40, 45. Nothing was changed."
    until(lambda: refusal in cluster.resilient("rollback", "7")[1], "three checkpoints")
    assert cluster.status()["round"] == 1

    cluster.write("hold", "22")
    assert cluster.resilient("rollback", "20", "--skip", "21:23", "--wait")[0] == 0
    [set_aside] = folder.glob("_set-aside-*")
    assert (checkpoints(folder), checkpoints(set_aside)) == ([20], [40, 45])

    # A new launch skips the rest of the range.
    until(lambda: any((c.round, c.step) == (2, 22) for c in cluster.journal("committed")))
    for agent in cluster.agents:
        agent.kill_node()
    (cluster.folder / "hold").unlink()
    cluster.job_id += "-again"
    ends_exactly(cluster, *cluster.start_in_order("node0", "node1"))
    assert checkpoints(set_aside) == [40, 45]
