"""A checkpoint serves another number of ranks, torch's own tools, and `resilient export`."""

import json
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import elastic_agent
from elastic_agent.cli.main import main as resilient
from tests.support.cluster import needs_fsdp
from tests.support.training import checkpoints

SIZED = Path(__file__).with_name("sized.py")
WITH_TORCH_ALONE = """
import sys
sys.modules["elastic_agent"] = None
import torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

dcp_to_torch_save("ckpt/step-000000003", "converted.pt")
net = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 3))
dcp.load({"net": net}, checkpoint_id="ckpt/step-000000003")
torch.save(net.state_dict(), "loaded.pt")
"""


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@needs_fsdp
@pytest.mark.long
@pytest.mark.parametrize("kind", ["fsdp", pytest.param("ddp", marks=pytest.mark.exhaustive)])
def test_what_four_ranks_have_saved_is_read_by_torch_by_export_and_by_two(cluster, kind):
    def train(ranks, *arguments, code=0):
        flags = ["--agent", "resilient", "--standalone", "--local-addr", "127.0.0.1"]
        agent = cluster.torchrun(*flags, "--nproc-per-node", ranks, SIZED, kind, *arguments)
        assert agent.wait() == code
        return agent

    def load(name):
        return torch.load(cluster.folder / f"{name}.pt", weights_only=True)

    cluster.policy(warm_start=False, max_restarts=0)
    train(4, "four", 3)
    saved = load("four-after")

    subprocess.run([sys.executable, "-c", WITH_TORCH_ALONE], cwd=cluster.folder, check=True)
    assert_same(load("loaded"), saved["net"])
    converted = load("converted")
    assert_same(converted["net"], saved["net"])
    assert_same(converted["optimizer"]["state"]["0"], saved["optimizer"]["state"][0])
    assert converted["progress"] == saved["progress"]

    export = cluster.fork("resilient", "export", "ckpt", "exported.pt")
    assert export.wait() == 0
    export.says("the ranks differ in net.1.running_mean")
    assert list(load("exported")) == ["net", "schedule", "data", "progress"]
    assert_same(load("exported")["net"], saved["net"])

    reset = train(2, "two", 5, "progress.position").says(
        "saved by 4 ranks, and this job has 2.* is reset: (.*)"
    )[1]
    assert reset == (
        "the global random generators, net.1.running_mean (to rank 0's), "
        "net.1.running_var (to rank 0's), data, progress['position']."
    )
    assert_same(load("two-before"), saved | {"progress": {"epoch": 2, "position": 0}})
    assert checkpoints(cluster.folder / "ckpt") == [3, 5]


@pytest.fixture
def folder(tmp_path):
    """It has steps 1 and 2."""
    state, values = elastic_agent.State(tmp_path / "ckpt", save_every=1, overhead=None), {}
    for step in range(state.restore(values=values) + 1, 3):
        values.update(step=torch.tensor(step), odd=Fraction(1, 3))
        state.commit(step)
    state.close()
    return tmp_path / "ckpt"


def export(source, target):
    return resilient(["export", str(source), str(target)])


def test_export_takes_the_newest_step_and_leaves_out_what_needs_code(folder, capsys):
    file = folder.with_name("weights.pt")
    assert export(folder, file) == 0
    assert torch.load(file, weights_only=True) == {"values": {"step": 2, "odd": None}}
    assert "values.odd would need the script's own classes" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["a tensor", "no ranks"])
def test_export_of_a_torn_newest_step_fails_and_names_the_one_before(folder, capsys, damage):
    newest, file = folder / "step-000000002", folder.with_name("weights.pt")
    if damage == "a tensor":
        (newest / "__0_0.distcp").write_bytes(b"")
    else:
        index = newest / "rank-0" / "index.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"size": 0}))
    assert export(folder, file) == 1 and not file.exists()
    assert re.search(r"step-0*2 is incomplete.* give \S*step-0*1\.", capsys.readouterr().err)
    assert export(folder / "step-000000001", file) == 0


def test_export_runs_no_code_that_a_checkpoint_names(tmp_path):
    class Intruder:
        def __reduce__(self):
            return open, (str(tmp_path / "intruded"), "w")

    state = elastic_agent.State(tmp_path / "ckpt")
    state.commit(state.restore(values={"intruder": Intruder()}) + 1)
    state.close()
    assert export(tmp_path / "ckpt", tmp_path / "weights.pt") == 0
    assert not (tmp_path / "intruded").exists()


@pytest.mark.parametrize(
    ("source", "target", "error"),
    [
        ("missing", "weights.pt", "has no checkpoint"),
        ("ckpt", "missing/weights.pt", "in a folder that exists"),
        ("ckpt", "ckpt", "Give the name of a file"),
    ],
)
def test_export_names_a_bad_argument(folder, capsys, source, target, error):
    assert export(folder.parent / source, folder.parent / target) == 2
    assert error in capsys.readouterr().err
