"""A framework's job with the one line ends with the weights of an undisturbed one without it."""

import json
import os
import signal

import pytest

from tests.frameworks.guides import launch
from tests.support.cluster import ROOT, needs_fsdp, until
from tests.support.libraries import add_libraries
from tests.support.observed import history, until_spare
from tests.support.reader import Reader

pytestmark = [pytest.mark.long, pytest.mark.timeout(500)]

HUGGING_FACE, LIGHTNING, STORAGE = (
    ROOT / "tests" / "support" / f"{name}_script.py"
    for name in ("hugging_face", "lightning", "storage")
)
COLD = {"seats": 1, "workers": 2, "warm_start": False}
KILL = "import time; time.sleep(1); os.kill(os.getpid(), signal.SIGKILL)"  # once fingerprinted
TEAR = "os.truncate(saved_file, 100); os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture(autouse=True)
def on_cpus(cluster):
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""


def under_stock(cluster, *script):
    cluster.write("journal", "")
    line = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    return cluster.torchrun(*line, *script)


def ends_as_if_undisturbed(training):
    cluster = training.cluster
    cluster.finish()
    output = "".join(agent.output for agent in cluster.agents)
    assert "STARTED AGAIN" not in output and "INEXACTLY" not in output
    ours, *others = [(entry.weights, entry.evaluated) for entry in cluster.journal("ended")]
    assert others == [ours] * 3


def own_checkpoints(cluster):
    return sorted(path.name for path in cluster.folder.glob("out/checkpoint-*"))


@pytest.mark.parametrize(
    "script",
    [
        HUGGING_FACE,
        pytest.param(LIGHTNING, marks=pytest.mark.exhaustive),
        pytest.param(STORAGE, marks=[needs_fsdp, pytest.mark.exhaustive]),
    ],
    ids=lambda script: script.stem,
)
def test_through_a_killed_worker_a_killed_node_and_a_stop(training, cluster, script):
    training.start(script=script).until_warm()

    def repeats_little_after(fault):
        training.until_complete()
        complete = training.committed(training.round)
        training.until_complete()
        fault()
        assert complete <= training.restarts() <= training.committed(training.round - 1)

    repeats_little_after(lambda: os.kill(training.ranks[1].pid, signal.SIGKILL))
    assert all(entry.is_warm for entry in training.ranks)
    cluster.start("spare")
    until_spare(cluster, "spare")
    repeats_little_after(cluster.on("node0").kill_node)
    assert [entry.node for entry in training.ranks] == ["spare", "node1"]
    assert not own_checkpoints(cluster) and not list(cluster.folder.glob("out/**/step-*"))

    # All memory goes with the agents, and the job is then submitted anew.
    assert cluster.resilient("stop", "--wait")[0] == 0
    assert {cluster.on(node).wait() for node in ("node1", "spare")} == {1}
    stopped_at, training.round = training.committed(training.round), 0
    under_stock(cluster, script)
    assert training.restarts() == stopped_at
    ends_as_if_undisturbed(training)
    assert list(cluster.folder.glob(f"out/**/step-*{stopped_at}"))


def test_a_kill_in_the_middle_of_a_save_costs_neither_the_job_nor_that_checkpoint(
    training, cluster
):
    flags = ("--save-steps", 8, "--resume-if-there")
    training.start(*flags, script=HUGGING_FACE, seats=1, workers=2).until_warm()
    training.order(0, "saved-optimizer.pt", TEAR)
    step = training.restarts()
    torn = training.committed(1)
    assert torn % 8 == 0 and torn - 8 <= step < torn
    until(lambda: training.committed() > torn + 1)

    # Stock's agent has no memory, and goes back to the checkpoint before.
    training.order(0, "saved-optimizer.pt", "import time; note('saving'); time.sleep(99)")
    cluster.until_noted("saving")
    cluster.on("node0").kill_node()
    torn = training.committed(2)
    assert f"checkpoint-{torn}" in own_checkpoints(cluster)
    stock, training.round = under_stock(cluster, HUGGING_FACE, *flags), 1
    stock.says(f"checkpoint-{torn} is incomplete, and is skipped")
    stock.says(f"restored step {torn - 8} from out/checkpoint-{torn - 8}")
    until(lambda: training.committed() > torn)
    ends_as_if_undisturbed(training)
    assert own_checkpoints(cluster) == sorted(p.name for p in cluster.folder.glob("calm/check*"))


@pytest.mark.parametrize(
    "script",
    [pytest.param(HUGGING_FACE, marks=pytest.mark.exhaustive), LIGHTNING],
    ids=lambda script: script.stem,
)
def test_a_trainer_that_starts_over_is_never_silent(training, cluster, script):
    training.start("--unchanged", script=script, seats=1, warm_start=False)
    until(lambda: training.committed() > 40)
    os.kill(training.ranks[0].pid, signal.SIGKILL)
    assert training.restarts() == 0
    agent = cluster.on("node0")
    lost = agent.says(r"WARNING: round 2 has STARTED AGAIN FROM STEP 0, and at least (\d+) steps")
    assert 0 < int(lost[1]) <= training.committed(1) + 1
    until(lambda: training.committed(2) > training.committed(1))
    cluster.finish()
    agent.says("work done again(.|\n)*STARTED AGAIN.*prepare_trainer")
    assert "started_over" in [event["type"] for event in history(cluster)["events"]]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "command",
    [(HUGGING_FACE, "--save-steps", 8), pytest.param((LIGHTNING, "--sharded"), marks=needs_fsdp)],
    ids=lambda command: command[0].stem,
)
def test_a_trainer_that_would_harm_its_checkpoints_fails_the_job(training, cluster, command):
    script, *flags = command
    training.start("--unchanged", *flags, script=script, seats=1, workers=2)
    until(lambda: training.committed() > 17)
    training.order(0, "pause", "os.kill(os.getpid(), signal.SIGKILL)")  # outside any save
    agent = cluster.on("node0")
    assert agent.wait() == 1
    agent.says("the job failed: .*begins at step 0, and would .*prepare_trainer")
    assert len(history(cluster)["rounds"]) == 2
    assert [*cluster.folder.glob("out/checkpoint-*"), *cluster.folder.glob("out/only.ckpt")]


def test_a_torn_checkpoint_of_an_unchanged_script_gets_the_advice(training, cluster):
    flags = ("--unchanged", "--save-steps", 8, "--resume-if-there")
    cluster.flags = ["--max-restarts", 2]
    training.start(*flags, script=HUGGING_FACE, seats=1).until_warm()
    until(lambda: training.committed() > 8)
    training.order(0, "pause", "os.kill(os.getpid(), signal.SIGKILL)")  # outside any save
    assert training.restarts() > 0
    training.order(0, "saved-optimizer.pt", TEAR)
    agent = cluster.on("node0")
    assert agent.wait() == 1
    agent.says("the job failed: .*cannot load its checkpoint.*prepare_trainer")
    assert "raise --max-restarts" not in agent.output and "STARTED AGAIN" not in agent.output


@needs_fsdp
def test_a_trainer_with_fsdp2_gets_its_shards_back(training, cluster):
    training.start("--fsdp", script=HUGGING_FACE, **COLD).until_complete()
    os.kill(training.ranks[1].pid, signal.SIGKILL)
    assert training.restarts() > 0
    ends_as_if_undisturbed(training)


def test_of_a_peft_model_only_the_adapters_are_taken(training, cluster):
    add_libraries(cluster, "trainer-libraries")
    training.start("--lora", "--save-steps", 2, script=HUGGING_FACE, **COLD)
    assert cluster.resilient("restart")[0] == 0
    assert training.restarts() == training.committed(1)
    [index] = cluster.folder.glob("out/_resilient/step-*/rank-0/index.json")
    weights = [name for name in json.loads(index.read_text())["digests"] if name[:6] == "model."]
    assert weights and all("lora_" in name for name in weights)
    ends_as_if_undisturbed(training)
    assert not (cluster.folder / "out" / "_resilient").exists()  # The trainer has saved since.


def test_deepspeed_resumes_from_its_own_checkpoints_and_saves_in_a_planned_stop(training, cluster):
    add_libraries(cluster, "trainer-libraries")
    with Reader(cluster, "how-to/deepspeed.md", {"train.py": HUGGING_FACE}) as reader:
        reader.follow("Prepare the trainer")
        launch(training, reader.take("Launch the job"), "--save-steps", 20)
    training.ranks = training.next_round()
    cluster.on("node0").says("no snapshots are taken with DeepSpeed")
    until(lambda: training.committed() > 20)
    training.order(0, "saved-scheduler.pt", TEAR)
    assert training.restarts() == training.committed(1) - 20
    assert cluster.resilient("restart")[0] == 0
    assert training.restarts() == training.committed(2)
    ends_as_if_undisturbed(training)


@pytest.mark.exhaustive
def test_trls_sft_trainer_survives_a_killed_worker(training, cluster):
    add_libraries(cluster, "datasets")
    training.start("--trl", script=HUGGING_FACE, **COLD)
    cluster.until_noted("snapshot", 2 * 3)  # The second has its copies by the time of the third.
    training.order(1, "pause", KILL)
    assert training.restarts() > 0
    ends_as_if_undisturbed(training)
    assert training.resumes() == [None, "exact"]


@needs_fsdp
def test_lightning_with_shards_resumes_from_memory_and_from_its_own_checkpoint(training, cluster):
    training.start("--sharded", script=LIGHTNING, **COLD)
    until(lambda: training.committed() > 18)  # The second save has replaced the first.
    training.order(1, "pause", KILL)
    assert training.restarts() >= 16
    cluster.on("node0").says("restored step .* from (memory|.*only.ckpt)")
    cluster.on("node0").kill_node()
    stock, training.round = under_stock(cluster, LIGHTNING, "--sharded"), 0
    stock.says("restored step .* from .*out/only.ckpt")
    assert training.restarts() % 8 == 0
    ends_as_if_undisturbed(training)


@needs_fsdp
@pytest.mark.exhaustive
def test_lightnings_fsdp_resumes_from_its_own_checkpoints_and_saves_in_a_planned_stop(
    training, cluster
):
    training.start("--fsdp", script=LIGHTNING, **COLD)
    cluster.on("node0").says("no snapshots are taken with FSDPStrategy")
    until(lambda: training.committed() > 9)
    training.order(1, "pause", KILL)
    assert training.restarts() in range(8, training.committed(1) + 1, 8)
    assert cluster.resilient("restart")[0] == 0
    assert training.restarts() == training.committed(2)
    ends_as_if_undisturbed(training)
