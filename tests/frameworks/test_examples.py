"""The lines in docs/frameworks.md."""

import re

import pytest

from tests.support.cluster import BIN, ROOT
from tests.support.observed import restores

pytestmark = pytest.mark.long

KILLED_EXAMPLE = ROOT / "tests" / "support" / "killed_example.py"


@pytest.mark.parametrize(
    ("example", "line"),
    [
        (
            "with_transformers.py",
            "accelerate launch --multi_gpu --num_processes 2 --main_process_port 0",
        ),
        ("with_lightning.py", "resilient run --standalone --nproc-per-node 2"),
    ],
)
def test_an_example_runs(cluster, example, line):
    program, *words = line.split()
    cluster.policy(warm_start=False)
    env = {"PET_AGENT": "resilient", "CUDA_VISIBLE_DEVICES": ""}
    agent = cluster.execute(BIN / program, *words, ROOT / "examples" / example, env=env)
    assert agent.wait() == 0
    agent.says("starting at step 0(.|\n)*final weights(.|\n)*the job succeeded in round 1")
    assert list(cluster.folder.glob("checkpoints/*60*"))


@pytest.mark.parametrize(
    "example", ["with_accelerate.py", pytest.param("with_fabric.py", marks=pytest.mark.exhaustive)]
)
def test_a_hand_written_loop_survives_a_killed_worker(training, cluster, example):
    """The fault is in the second of three epochs."""
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""
    line = (35, ROOT / "examples" / example, "--steps", 60)
    training.prepare(*line, script=KILLED_EXAMPLE, seats=1, workers=2, warm_start=False)
    agent = cluster.start("node0")
    assert agent.wait() == 0
    assert restores(cluster)[-1] == (34, "memory")
    ours, undisturbed = re.findall(r"final weights: (\w+)", agent.output)
    assert ours == undisturbed
    assert training.resumes() == [None, "exact"]
