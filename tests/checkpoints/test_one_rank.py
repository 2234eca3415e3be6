"""Checkpoints under plain Python, with no agent."""

import os
import shutil
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp

import elastic_agent
from elastic_agent.runtime.checkpoints.folder import Folder
from tests.support.training import checkpoints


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


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (name, damage)
        for name in ("rank-0/index.json", ".metadata", "__0_0.distcp")
        for damage in ("removed", "cut short", "zeroed")
        if (name, damage) != (".metadata", "removed")
    ],
)
def test_a_torn_checkpoint_is_passed_over_and_saved_again(tmp_path, capsys, name, damage):
    _, undisturbed = count_to(4, tmp_path)
    file = tmp_path / "step-000000004" / name
    data = file.read_bytes()
    file.unlink()
    if damage != "removed":
        half = len(data) // 2
        file.write_bytes(data[:half] + (bytes(len(data) - half) if damage == "zeroed" else b""))
    assert count_to(4, tmp_path) == (2, undisturbed)
    said = capsys.readouterr().err
    assert "is incomplete or damaged on rank 0" in said
    assert "2 steps are lost: the job had reached step 4." in said
    assert count_to(4, tmp_path) == (4, undisturbed)


def test_with_only_torn_checkpoints_it_does_not_start_from_step_0(tmp_path):
    count_to(2, tmp_path)
    (tmp_path / "step-000000002" / "__0_0.distcp").unlink()
    with pytest.raises(RuntimeError, match=r"every checkpoint in .* is incomplete"):
        count_to(4, tmp_path)


def test_a_checkpoint_of_other_objects_is_refused(tmp_path):
    count_to(2, tmp_path)
    with pytest.raises(ValueError, match="has counter, but no model"):
        count_to(4, tmp_path, name="model")


def test_a_zombie_of_an_old_round_cannot_publish(tmp_path):
    state = elastic_agent.State(tmp_path)
    state.commit(state.restore(counter=Counter()) + 5)
    Folder(tmp_path).take_over("a later round")
    with pytest.raises(RuntimeError, match="another round or job has taken over"):
        state.close()
    assert sorted(os.listdir(tmp_path)) == [".writer", "_resilient_runs.jsonl"]
    state.close()  # It is closed all the same, and its failure is not raised again.


def test_a_folder_that_is_lost_while_training_is_made_again(tmp_path):
    state = elastic_agent.State(tmp_path / "ckpt")
    state.restore(counter=Counter())
    shutil.rmtree(tmp_path / "ckpt")
    state.commit(3)
    state.close()
    assert checkpoints(tmp_path / "ckpt") == [3]


def test_only_as_many_are_kept_as_asked_for(tmp_path):
    state = elastic_agent.State(tmp_path, save_every=1, keep=2, overhead=None)
    for step in range(state.restore(counter=Counter()), 5):
        state.commit(step + 1)
    state.close()
    assert checkpoints(tmp_path) == [4, 5]


def test_a_plain_dict_is_changed_in_place(tmp_path):
    saved = {"epoch": 3, "best": torch.tensor(0.5), "seen": {Fraction(1, 3)}}
    state = elastic_agent.State(tmp_path)
    state.commit(state.restore(progress=saved) + 1)
    progress = {"epoch": 0, "stale": True}
    state = elastic_agent.State(tmp_path)
    assert state.restore(progress=progress) == 1
    state.close()
    assert progress == saved


@pytest.mark.parametrize(
    ("error", "saved"),
    [(KeyError(), []), (SystemExit(1), []), (SystemExit(0), [1]), (StopIteration(), [1])],
    ids=repr,
)
@pytest.mark.parametrize("kind", [elastic_agent.State, elastic_agent.SnapshotStorage])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_closing_saves_nothing_while_an_error_passes(tmp_path, kind, error, saved):
    with pytest.raises(type(error)), kind(tmp_path) as state:
        if kind is elastic_agent.State:
            state.commit(state.restore() + 1)
        else:
            dcp.save({"a": 1}, checkpoint_id="1", storage_writer=state)
        raise error
    assert checkpoints(tmp_path) == saved
    state.close()  # The script has handled the error.
    assert checkpoints(tmp_path) == [1]


def test_a_whole_training_may_run_in_an_exception_handler(tmp_path):
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        with elastic_agent.State(tmp_path) as state:
            state.commit(state.restore() + 1)
    assert checkpoints(tmp_path) == [1]


@pytest.mark.parametrize(
    "argument",
    [
        {"checkpoint_dir": 3},
        {"save_every": 0},
        {"keep": 0},
        {"overhead": 0},
        {"overhead": 2},
        {"overhead": "2%"},
    ],
    ids=str,
)
@pytest.mark.parametrize("taker", [elastic_agent.State, elastic_agent.recoverable])
def test_a_bad_argument_is_named_at_once(taker, argument):
    [name] = argument
    with pytest.raises((TypeError, ValueError), match=f"{name} is .*Give"):
        taker(**argument)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda state: state.commit(1), r"call state.restore\(...\) before"),
        (lambda state: state.restore(steps=3), r"restore\(steps=...\) needs state_dict"),
        (lambda state: state.restore(all={"one": Counter()}), "under a name of its own"),
        (lambda state: state.commit(state.restore()), r"commit\(0\) follows step 0"),
        (lambda state: (state.restore(), state.restore()), "called already"),
    ],
)
def test_a_mistake_in_using_the_state_is_named(body, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        elastic_agent.recoverable(body)()
