"""The lines in docs/frameworks.md."""

import pytest

from tests.support.cluster import BIN, ROOT

pytestmark = pytest.mark.long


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
