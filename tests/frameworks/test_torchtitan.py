"""The real package, through `-m elastic_agent.torchtitan`'s `main`, with FSDP2 on two ranks."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from elastic_agent.boot._resilient_trackers import RUN_VARIABLE
from elastic_agent.runtime.frameworks.framework_checkpoints import newest
from elastic_agent.runtime.frameworks.torchtitan import _Checkpoints
from tests.frameworks.guides import launch
from tests.frameworks.test_bad_steps import verdicts
from tests.support.cluster import ROOT, until
from tests.support.libraries import add_libraries
from tests.support.observed import restores
from tests.support.reader import Reader

SCRIPT = ROOT / "tests" / "support" / "torchtitan_script.py"
OPTIONS = ("--training.steps", 20, "--checkpoint.interval", 8)


@pytest.fixture
def plan():
    return {}


@pytest.fixture
def calm_weights(cluster, plan):
    """torchtitan without us leaves step-8, step-16 and an export at step-20."""
    cluster.write("plan.json", json.dumps(plan))
    add_libraries(cluster, "torchtitan", "datasets", "trackers")
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""
    line = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    assert cluster.torchrun(*line, SCRIPT, "--unchanged", *OPTIONS).wait() == 0
    weights = final_weights(cluster)
    cluster.write("journal", "")
    return weights


def final_weights(cluster):
    return {entry.rank: entry.weights for entry in cluster.journal("ended") if entry.step == 20}


def first_steps(cluster):
    return list({entry.round: entry.step for entry in cluster.journal("step")[::-1]}.values())[::-1]


def run(training, *options):
    training.prepare(*OPTIONS, *options, script=SCRIPT, seats=1, workers=2, warm_start=False)
    assert training.cluster.start("node0").wait() == 0


@pytest.mark.long
@pytest.mark.timeout(500)
def test_a_new_run_survives_a_killed_worker(training, cluster, calm_weights):
    replace = {"-m elastic_agent.torchtitan": SCRIPT, "--module llama3 --config llama3_8b": ""}
    with Reader(cluster, "how-to/torchtitan.md", replace) as reader:
        command = reader.take("Launch the job")
    agent = launch(training, command, *OPTIONS, "--dump_folder", "new", "--fatal-step", 14)
    assert agent.wait() == 0
    agent.says(r"restored step \d+ from memory")
    assert first_steps(cluster)[0] == 1 < first_steps(cluster)[1]
    assert final_weights(cluster) == calm_weights
    assert training.resumes() == [None, "exact"]


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.timeout(500)
def test_it_takes_over_a_run_at_its_load_step_and_survives_a_killed_worker(
    training, cluster, calm_weights
):
    export = cluster.folder / "outputs" / "checkpoint" / "step-20" / ".metadata"
    export.unlink()
    options = ("--checkpoint.load_step", 8, "--fatal-step", 14, "--metrics.enable_tensorboard")
    run(training, *options)
    (step, checkpoint), (_, source) = restores(cluster)
    assert step == 8 and checkpoint.endswith("/step-8") and source == "memory"
    first, second = first_steps(cluster)
    assert first == 9 <= second <= 14
    assert final_weights(cluster) == calm_weights
    assert training.resumes() == ["unchecked", "exact"]
    assert export.exists()
    assert len(list(cluster.folder.glob("outputs/tb/*"))) == 1


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.timeout(500)
def test_a_restart_does_not_go_back_to_the_initial_load_path(training, cluster, calm_weights):
    start = cluster.folder / "outputs" / "checkpoint" / "step-8"
    options = ("--checkpoint.initial_load_path", start, "--checkpoint.no-initial_load_model_only")
    run(training, *options, "--dump_folder", "new", "--fatal-step", 14)
    assert first_steps(cluster)[0] == 9
    assert final_weights(cluster) == calm_weights
    assert training.resumes() == [None, "exact"]


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.timeout(500)
@pytest.mark.parametrize(
    "plan",
    [{"faults": [{"step": 8, "rank": 1, "once": True}, {"step": 16, "rank": 0}], "omit": [16]}],
)
def test_its_error_for_a_bad_loss_hides_no_verdict_and_prevents_no_skip(cluster, calm_weights):
    cluster.size, cluster.workers = 1, 2
    cluster.script = [SCRIPT, *OPTIONS, "--dump_folder", "new", "--metrics.log_freq", 16]
    cluster.policy(bad_steps={"action": "skip"})
    assert cluster.start("node0").wait() == 0
    assert verdicts(cluster) == [("transient", 8, 1, "node0"), ("unknown", 16, 0, "node0")]
    assert final_weights(cluster) == calm_weights
    assert cluster.status()["budget_used"] == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_with_load_step_only_this_runs_later_checkpoints_count(tmp_path, monkeypatch):
    def save(step, key="train_state"):
        dcp.save({key: {"step": torch.tensor(step)}}, checkpoint_id=tmp_path / f"step-{step}")

    def newest_step(load_step):
        return newest(_Checkpoints(str(tmp_path), load_step), None).step

    monkeypatch.setenv(RUN_VARIABLE, "run")
    for step in (8, 16, 24):
        save(step)
    save(30, key="weights")
    (tmp_path / "_resilient" / "step-000000027").mkdir(parents=True)
    assert newest_step(-1) == 24
    _Checkpoints(str(tmp_path), 8).mark_start_of_run()
    assert newest_step(8) == 8
    assert not (tmp_path / "_resilient").exists() and any(tmp_path.glob("_resilient-*/step-*27"))
    until(lambda: save(16) or newest_step(8) == 16)  # The file system's clock must have moved.
