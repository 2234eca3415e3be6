"""The examples for Hugging Face and Lightning resume warm, after a kill in the middle of a save."""

import pytest

from tests.support.cluster import ROOT

# Runs an example. In round 1, the second checkpoint's first file is left half written.
SABOTEUR = """
import os, runpy, signal, sys, time
import torch

real_save = torch.save

def save(state, file, *args, **options):
    real_save(state, file, *args, **options)
    path = str(getattr(file, "name", file))
    if os.environ["TORCHELASTIC_RESTART_COUNT"] + os.environ["RANK"] != "00":
        return
    if "checkpoint-40" in path or (isinstance(state, dict) and state.get("global_step") == 40):
        while not os.path.exists("go"):
            time.sleep(0.05)
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save, example = save, sys.argv[1]
sys.path.insert(0, os.path.dirname(example))
print("is warm:", "_resilient_warm.server" in sys.modules)
sys.argv[1:] = ["--checkpoint-dir", "ckpt"]
runpy.run_path(example, run_name="__main__")
"""


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("example", ["with_transformers.py", "with_lightning.py"])
def test_it_resumes_from_the_last_whole_checkpoint_with_the_same_weights(cluster, example):
    cluster.size, cluster.workers = 1, 2
    cluster.env |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    cluster.script = [cluster.write("saboteur.py", SABOTEUR), ROOT / "examples" / example]
    agent = cluster.start("a")
    agent.says("warm start is ready")
    cluster.write("go", "")
    weights = agent.says("resuming from .*(-20|latest.ckpt)(.|\n)*final weights: (.*)")[3]
    assert agent.wait() == 0
    assert agent.output.count("is warm: True") == 2
    assert "starts again, cold" not in agent.output

    line = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    stock = cluster.torchrun(*line, ROOT / "examples" / example, "--checkpoint-dir", "calm")
    assert stock.says("final weights: (.*)")[1] == weights
    assert stock.wait() == 0
