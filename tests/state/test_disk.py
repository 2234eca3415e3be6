"""Checkpoints, and what happens when memory does not have the state."""

import os
import shutil
import signal

import pytest
import torch
from elastic_agent.runtime.state.agreement import Agreement
from elastic_agent.runtime.state.disk import Disk
from elastic_agent.runtime.state.snapshot import Draft

import elastic_agent
from tests.support.cluster import ROOT, needs_fsdp, until


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def kill_all(training):
    for number in (signal.SIGSTOP, signal.SIGKILL):  # None may see another die, and survive it.
        for entry in training.ranks:
            os.kill(entry.pid, number)


def hold(training, name, rank=0, first="pass"):
    """Keep a rank between two steps. Its peers then have no send under way, to be stuck in."""
    training.order(rank, "pause", f"{first}; note({name!r}); time.sleep(999)")
    training.cluster.until_noted(name)


@needs_fsdp
def test_the_disk_serves_when_memory_cannot_until_it_is_lost_too(training, cluster):
    folder = cluster.folder / "ckpt"
    training.start("--sharded", "--checkpoint-dir", folder)
    training.until_warm()
    agent = cluster.on("node0")

    until(lambda: training.committed() > 45)
    hold(training, "held for the kill")
    until(
        lambda: (
            checkpoints(folder)[-1] > training.committed() - 12
            and not list(folder.glob(".partial-*"))
        )
    )
    kill_all(training)
    training.ranks = training.next_round()
    assert {entry.step % 10 for entry in training.ranks} == {0}

    hold(training, "held for the notice")
    cluster.on("node1").signal(signal.SIGTERM)  # a preemption notice
    assert cluster.on("node1").wait() == 143
    assert checkpoints(folder)[-1] >= training.committed(2) - 1
    *_, whole, torn = checkpoints(folder)
    assert len(checkpoints(folder)) == 3

    [part] = folder.glob(f"step-*{torn}/rank-1/*.distcp")
    part.write_bytes(part.read_bytes()[:-100])
    os.kill(training.ranks[0].pid, signal.SIGKILL)  # It has rank 1's copy.
    newcomer = cluster.start("node2")
    training.ranks = training.next_round()
    newcomer.says(f"step-0*{torn} is torn on rank 1, and is passed over")
    agent.says(f"restored step {whole} from .*ckpt. {torn - whole} steps are lost")

    hold(training, "held for the loss")
    until(lambda: not list(folder.glob(".partial-*")))
    shutil.rmtree(folder)
    kill_all(training)
    assert [agent.wait(), newcomer.wait()] == [1, 1]
    agent.says(r"the job failed: .*the job had reached step \d+, .* has no checkpoint")
    assert cluster.status()["restarts"] == 3


def test_a_rank_that_cannot_unwind_still_saves_on_a_preemption_notice(training, cluster):
    folder = cluster.folder / "ckpt"
    timeouts = {"stop_grace": 3600}  # which is not waited out, once the save is over
    training.start(
        "--checkpoint-dir", folder, "--save-every", 10**6, timeouts=timeouts, warm_start=False
    )
    deaf = "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})"
    hold(training, "stuck", rank=1, first=deaf)

    cluster.on("node0").signal(signal.SIGTERM)
    assert cluster.on("node0").wait() == 143
    assert checkpoints(folder) in ([training.committed() - 1], [training.committed()])
    [step] = checkpoints(folder)
    assert [Disk(folder, 1).load(step, rank, 2).step for rank in (0, 1)] == [step, step]
    cluster.on("node1").says("rank 1 has not unwound")
    cluster.on("node1").says("round 2 waits for an agent")


@pytest.mark.parametrize(
    "example",
    [
        "recoverable_ddp.py",
        pytest.param("recoverable_fsdp.py", marks=[needs_fsdp, pytest.mark.long]),
    ],
)
def test_an_example_resumes_under_stock_torchrun_from_what_our_agent_saved(cluster, example):
    def run(*agent, folder, steps):
        script = [ROOT / "examples" / example, "--checkpoint-dir", folder, "--steps", steps]
        launched = cluster.torchrun(
            *agent, "--standalone", "--nproc-per-node", 2, "--local-addr", "127.0.0.1", *script
        )
        assert launched.wait() == 0
        return launched

    ours = run("--agent", "resilient", folder="ckpt", steps=120)
    assert checkpoints(cluster.folder / "ckpt") == [100, 120]
    shutil.rmtree(cluster.folder / "ckpt" / "step-000000120")
    stock = run(folder="ckpt", steps=120)
    stock.says("restored step 100")
    assert stock.says("final weights: .*")[0] == ours.says("final weights: .*")[0]


class Counter:
    def __init__(self):
        self.count = torch.zeros(3, dtype=torch.bfloat16)

    def state_dict(self):
        return {"count": self.count, "nested": [{"empty": torch.zeros(0)}]}

    def load_state_dict(self, state):
        self.count = state["count"]


def count_to(steps, folder, name="counter"):
    """Under plain Python. Return the first step, and the counter with a random number added."""

    @elastic_agent.recoverable(checkpoint_dir=folder, save_every=2)
    def train(state):
        torch.manual_seed(1)
        counter = Counter()
        first = state.restore(**{name: counter})
        for step in range(first, steps):
            counter.count += torch.rand(3)
            state.commit(step + 1)
        return first, counter.count.tolist()

    return train()


def test_under_plain_python_it_resumes_with_its_random_state(tmp_path, capsys):
    _, undisturbed = count_to(9, None)
    assert count_to(9, tmp_path) == (0, undisturbed)
    assert "starting at step 0" in capsys.readouterr().err
    assert checkpoints(tmp_path) == [4, 6, 8]
    assert count_to(9, tmp_path) == (8, undisturbed)


@pytest.mark.parametrize("name", ["index.json", ".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("damage", ["removed", "cut short", "zeroed"])
def test_a_torn_checkpoint_is_passed_over_and_saved_again(tmp_path, capsys, name, damage):
    _, undisturbed = count_to(4, tmp_path)
    file = tmp_path / "step-000000004" / "rank-0" / name
    data = file.read_bytes()
    file.unlink()
    if damage != "removed":
        half = len(data) // 2
        file.write_bytes(data[:half] + (bytes(len(data) - half) if damage == "zeroed" else b""))
    assert count_to(4, tmp_path) == (2, undisturbed)
    said = capsys.readouterr().err
    assert "is torn on rank 0" in said
    assert "2 steps are lost: the job had reached step 4." in said
    assert count_to(4, tmp_path) == (4, undisturbed)


def test_with_only_torn_checkpoints_it_does_not_start_from_step_0(tmp_path):
    count_to(2, tmp_path)
    (tmp_path / "step-000000002" / "rank-0" / ".metadata").unlink()
    with pytest.raises(RuntimeError, match=r"every checkpoint in .* is torn"):
        count_to(4, tmp_path)


def test_a_checkpoint_of_other_objects_or_another_size_is_refused(tmp_path):
    count_to(2, tmp_path)
    with pytest.raises(ValueError, match="has counter, but no model"):
        count_to(4, tmp_path, name="model")
    with pytest.raises(ValueError, match="saved by 1 ranks, and this job has 8"):
        Disk(tmp_path, 1).load(2, 0, 8)


def test_a_zombie_of_an_old_round_cannot_publish(tmp_path, capsys):
    disk, old, new = Disk(tmp_path, 1), Agreement.for_default_group(), Agreement.for_default_group()
    disk.take_over(old)
    disk.take_over(new)
    disk.save(Draft({"counter": Counter()}).finish(0, 5), old, "save-5")
    assert "another round or job has taken over" in capsys.readouterr().err
    disk.save(Draft({"counter": Counter()}).finish(0, 3), new, "save-3")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".writer", "step-000000003"]


@pytest.mark.parametrize("late", [3, 5])
def test_a_save_that_ends_after_the_last_one_changes_nothing(tmp_path, capsys, late):
    disk, agreement = Disk(tmp_path, 1), Agreement.for_default_group()
    disk.take_over(agreement)
    disk.save(Draft({"counter": Counter()}).finish(0, 5), agreement, "last-save")
    published = (tmp_path / "step-000000005").stat().st_ino
    disk.save(Draft({"counter": Counter()}).finish(0, late), agreement, f"save-{late}")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".writer", "step-000000005"]
    assert (tmp_path / "step-000000005").stat().st_ino == published
    assert capsys.readouterr().err == ""


def test_a_folder_that_is_lost_while_training_is_made_again(tmp_path):
    disk, agreement = Disk(tmp_path / "ckpt", 1), Agreement.for_default_group()
    disk.take_over(agreement)
    shutil.rmtree(disk.folder)
    disk.save(Draft({"counter": Counter()}).finish(0, 3), agreement, "save-3")
    assert disk.load(3, 0, 1).step == 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda state: state.commit(1), r"call state.restore\(...\) before"),
        (lambda state: state.restore(steps=3), r"restore\(steps=...\) needs state_dict"),
        (lambda state: state.commit(state.restore()), r"commit\(0\) follows step 0"),
        (lambda state: (state.restore(), state.restore()), "called already"),
    ],
)
def test_a_mistake_in_using_the_state_is_named(body, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        elastic_agent.recoverable(body)()
