"""Bad steps and a rollback under each framework, with real agents and workers."""

import json
import re

import pytest

from tests.frameworks.test_faults import HUGGING_FACE, LIGHTNING, STORAGE
from tests.support.cluster import needs_fsdp, until
from tests.support.observed import history

pytestmark = [pytest.mark.long, pytest.mark.timeout(500)]

# The scripts save at every fourth step, and their epochs have 13 steps.
FAULTS = [
    {"step": 8, "rank": 0, "once": True},
    {"step": 14, "node": "node1"},
    {"step": 20, "rank": 0},
]
VERDICTS = [
    ("transient", 8, 0, "node0"),
    ("hardware", 14, 1, "node1"),
    ("data_or_model", 20, 0, "node2"),  # With no spare left, the seats were swapped.
]


def steps_among(names):
    matches = (re.fullmatch(r"(?:checkpoint|step)-([0-9]+)(?:\.ckpt)?", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def steps_in(folder):
    return steps_among(path.name for path in folder.iterdir())


def verdicts(cluster):
    events = (e for e in history(cluster)["events"] if e["type"] == "bad_step" and "verdict" in e)
    return [(e["verdict"], e["step"], e.get("rank"), e.get("node")) for e in events]


def run(cluster, script, faults, kept):
    """Train to step 25, go back to step 16 without the next two updates, and train to the end."""
    cluster.write("plan.json", json.dumps({"last": 27, "faults": faults, "omit": [17, 18, 20]}))
    cluster.write("hold", "16")
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""
    cluster.script = [script, "--save-steps", 4, "--keep-from", 16]
    cluster.policy(bad_steps={"action": "skip"})
    first, _, spare = cluster.start_in_order("node0", "node1", "node2")

    def until_kept(steps):
        refusal = f"It keeps these steps: {', '.join(map(str, steps))}. Nothing was changed."
        until(lambda: refusal in cluster.resilient("rollback", "7")[1], f"the checkpoints {steps}")

    first.says("step 8 was clean when it was repeated")
    first.says("node1 has a hardware fault")
    until_kept([16])  # The next fault could otherwise cut a save in the background short.
    cluster.write("hold", "25")
    first.says("to skip step 20")
    until_kept(kept)

    cluster.write("hold", "16")
    assert cluster.resilient("rollback", "16", "--skip", "17:18", "--wait")[0] == 0
    [set_aside] = cluster.folder.glob("out/_set-aside-*")
    assert (steps_in(set_aside.parent), steps_in(set_aside)) == ([16], kept[1:])
    (cluster.folder / "hold").unlink()

    cluster.finish(first, spare)
    ours, *others = [(entry.weights, entry.evaluated) for entry in cluster.journal("ended")]
    assert others == [ours] * 3
    status = cluster.status()
    assert [one["node"] for one in status["excluded"]] == ["node1"] and status["budget_used"] == 0
    assert "inexact" not in [entry["resumed"] for entry in history(cluster)["rounds"]]
    assert "STARTED AGAIN" not in first.output


def checkpoints_at_each_start(cluster):
    return [steps_among(entry.names) for entry in cluster.journal("checkpoints")]


def test_hugging_faces_trainer_gets_each_verdict_and_rolls_back(cluster):
    run(cluster, HUGGING_FACE, FAULTS, kept=[16, 20, 24])
    assert verdicts(cluster) == VERDICTS
    # The trainer keeps one checkpoint, and was about to save the bad steps 8 and 20.
    assert checkpoints_at_each_start(cluster) == [[], [4], [12], [12], [16], [16], [16], [16]]


@pytest.mark.exhaustive
def test_lightning_gets_each_verdict_and_rolls_back(cluster):
    run(cluster, LIGHTNING, [{"step": 1, "once": True, "rank": 1}, *FAULTS], kept=[16, 20, 24])
    assert verdicts(cluster) == [("transient", 1, 1, "node1"), *VERDICTS]
    assert checkpoints_at_each_start(cluster) == [[], [], [4], [12], [12], [16], [16], [16], [16]]


@pytest.mark.exhaustive
def test_lightning_saves_no_nan_on_an_exception(cluster):
    cluster.write("plan.json", json.dumps({"last": 9, "faults": [{"step": 6, "once": True}]}))
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""
    cluster.size, cluster.script = 1, [LIGHTNING, "--raises"]
    cluster.policy(max_restarts=1)
    agent = cluster.start("node0")
    assert agent.wait() == 0
    agent.says("on_exception.ckpt is not saved, as the weights are no longer finite")
    assert not list(cluster.folder.glob("out/*.ckpt"))
    ours, undisturbed = cluster.journal("ended")
    assert ours.weights == undisturbed.weights


@needs_fsdp
@pytest.mark.exhaustive
def test_a_snapshot_storage_gets_each_verdict_and_rolls_back(cluster):
    run(cluster, STORAGE, [{"step": 1, "once": True, "rank": 1}, *FAULTS], kept=[16, 24])
    assert verdicts(cluster) == [("transient", 1, 1, "node1"), *VERDICTS]
