"""The guides to the frameworks. Those to DeepSpeed and torchtitan run in tests/frameworks."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support.cluster import ROOT, needs_fsdp
from tests.support.reader import Reader

pytestmark = pytest.mark.docs

KILLED_EXAMPLE = ROOT / "tests" / "support" / "killed_example.py"
FATAL_STEP = 35  # For the hand-written loops, this is in the second of three epochs.


@pytest.fixture(autouse=True)
def offline_on_cpus(cluster):
    cluster.env |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    cluster.policy(warm_start=False)  # The restart comes before a fork server would be ready.


def with_a_kill(example):
    """The replacement that shortens an example's command, and kills one of its workers."""
    script = f"examples/{example}"
    return {f"{script} --steps 5000": f"{KILLED_EXAMPLE} {FATAL_STEP} {script} --steps 60"}


def check_exact_recovery(output):
    assert f"restored step {FATAL_STEP - 1} from memory" in output
    assert "INEXACTLY" not in output
    recovered, undisturbed = re.findall(r"final weights: (\w+)", output)
    assert recovered == undisturbed


def test_hugging_faces_trainer_survives_a_killed_worker(cluster):
    with Reader(cluster, "how-to/hugging-face.md", with_a_kill("with_transformers.py")) as reader:
        check_exact_recovery(reader.follow("Launch it and kill a worker"))
    assert (cluster.folder / "checkpoints" / "checkpoint-60").exists()


def test_lightnings_trainer_survives_a_killed_worker(cluster):
    with Reader(cluster, "how-to/lightning.md", with_a_kill("with_lightning.py")) as reader:
        check_exact_recovery(reader.follow("Launch it and kill a worker"))
    assert list(cluster.folder.glob("checkpoints/*step=60.ckpt"))


def test_a_fabric_loop_survives_a_killed_worker(training, cluster):
    line = (FATAL_STEP, ROOT / "examples" / "with_fabric.py", "--steps", 60)
    training.prepare(*line, script=KILLED_EXAMPLE, seats=1, workers=2, warm_start=False)
    agent = cluster.start("node0")
    assert agent.wait() == 0
    check_exact_recovery(agent.output)
    assert training.resumes() == [None, "exact"]


def test_an_accelerate_loop_survives_a_killed_worker_under_accelerate_launch(cluster):
    replace = with_a_kill("with_accelerate.py")
    replace["--multi_gpu"] = "--multi_gpu --main_process_port 0"
    with Reader(cluster, "how-to/accelerate.md", replace) as reader:
        check_exact_recovery(reader.follow("Use accelerate launch"))


LOG_AND_KILL = f"""
        import os, signal
        if dist.get_rank() == 1:
            print(step, file=open("steps-" + os.environ["TORCHELASTIC_RESTART_COUNT"], "a"))
            if step == {FATAL_STEP} and not os.path.exists("steps-1"):
                os.kill(os.getpid(), signal.SIGKILL)
        completed = step + 1"""


@needs_fsdp
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_loop_from_storage_step_neither_skips_nor_repeats_an_update(cluster):
    replace = {
        "STEPS = 5000": "STEPS = 50",
        "save_every=1000": "save_every=10",
        "completed = step + 1": LOG_AND_KILL,
    }
    with Reader(cluster, "how-to/distributed-checkpoint.md", replace) as reader:
        reader.follow("Change the loop")
        output = reader.follow("Launch it and kill a worker")

    restored = int(re.search(r"restored step (\d+) from memory", output)[1])
    after_the_restart = (cluster.folder / "steps-1").read_text().split()
    assert list(map(int, after_the_restart)) == list(range(restored, 50))
    saved = {"app.optimizer.state.weight.step": (updates := torch.zeros(()))}
    dcp.load(saved, checkpoint_id=cluster.folder / "ckpt" / "step-000000050")
    assert updates == 50
