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
def test_an_example_goes_on_from_its_checkpoint_when_it_is_run_again(cluster, example, line):
    def run(steps):
        program, *words = line.split()
        script = [ROOT / "examples" / example, "--steps", steps]
        env = {"PET_AGENT": "resilient", "CUDA_VISIBLE_DEVICES": ""}
        agent = cluster.execute(BIN / program, *words, *script, env=env)
        assert agent.wait() == 0
        agent.says("final weights(.|\n)*the job succeeded in round 1")
        return agent.output

    assert "starting at step 0" in run("20")
    assert "restored step 20 from" in run("25")
