"""One rank with no agent, where a prepared trainer has only its own checkpoints."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from elastic_agent import prepare_trainer
from elastic_agent.boot._resilient_probe import trainers
from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.frameworks import resumption
from elastic_agent.runtime.frameworks.framework_checkpoints import newest
from elastic_agent.runtime.frameworks.hugging_face_checkpoints import TrainerCheckpoints
from elastic_agent.runtime.state import StateLostError
from tests.support.resumes import as_run

pytestmark = pytest.mark.long


class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return {"loss": super().forward(x).square().mean()}


def trainer_in(folder, **options):
    """As in a new process. It has 10 steps, in epochs of 6."""
    import transformers

    resumption._trainings.clear()
    torch.manual_seed(0)
    options = {"max_steps": 10, "save_steps": 4, "use_cpu": True, "report_to": "none"} | options
    arguments = transformers.TrainingArguments(str(folder), disable_tqdm=True, **options)
    data = torch.utils.data.StackDataset(x=torch.randn(48, 4))
    return transformers.Trainer(Net(), arguments, train_dataset=data)


def trains(folder, *args, prepared=None, **options):
    """Return the steps that it has made, and the weights."""
    trainer = prepare_trainer(trainer_in(folder, **options), **prepared or {})
    trainer.train(*args)
    return trainer.model.calls, [p.tolist() for p in trainer.model.parameters()]


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.fixture
def out(tmp_path):
    """It has the checkpoints 4, 8 and 10 of a trainer that was not prepared."""
    trainer_in(tmp_path / "out").train()
    return tmp_path / "out"


def test_it_leaves_the_same_files_as_without_the_line(tmp_path, out):
    assert trains(tmp_path / "new", True)[0] == 10
    assert files_in(tmp_path / "new") == [Path("_resilient_runs.jsonl"), *files_in(out)]


def test_a_finished_training_makes_no_further_step(tmp_path, out):
    assert trains(out) == (0, trains(tmp_path / "new")[1])


def test_a_checkpoint_with_any_file_cut_short_or_missing_is_passed_over(tmp_path, out, capsys):
    for file in sorted((out / "checkpoint-10").iterdir()):
        whole = file.read_bytes()
        for length in (0, 7, len(whole) // 2, len(whole) - 2):
            file.write_bytes(whole[:length])
            assert newest(TrainerCheckpoints(str(out), 1), None).step == 8, (file, length)
        file.unlink()
        if file.name != "training_args.bin":  # A resumption does not read it.
            assert newest(TrainerCheckpoints(str(out), 1), None).step == 8, file
        file.write_bytes(whole)
    os.truncate(out / "checkpoint-10" / "optimizer.pt", 100)
    assert trains(out, str(out / "checkpoint-10")) == (2, trains(tmp_path / "new")[1])
    assert "checkpoint-10 is incomplete, and is skipped" in capsys.readouterr().err


def test_those_of_fewer_ranks_are_not_taken_for_torn(out):
    assert newest(TrainerCheckpoints(str(out), 2), None)[:3:2] == (10, "a rank's random generators")


def test_the_one_that_the_script_names_is_only_the_start(tmp_path, out):
    assert trains(tmp_path / "new", out / "checkpoint-4")[0] == 6
    shutil.rmtree(tmp_path / "new" / "checkpoint-10")
    assert trains(tmp_path / "new", out / "checkpoint-4")[0] == 2
    with pytest.raises(StateLostError, match=r"asks for .*chekpoint-4"):
        trains(tmp_path / "other", out / "chekpoint-4")


def test_a_second_training_in_one_folder_is_refused(tmp_path):
    trainer = prepare_trainer(prepare_trainer(trainer_in(tmp_path)))
    trainer.train()
    with pytest.raises(MismatchError, match="has already trained in"):
        trainer.train()
    assert trainer.model.calls == 10


@pytest.mark.parametrize("is_prepared", [True, False], ids=["saved by us", "saved without us"])
def test_another_learning_rate_is_refused_until_one_is_said_to_win(tmp_path, is_prepared):
    def rate_at_step_12(choice):
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(choice))
        trainer = trainer_in(folder, max_steps=12, learning_rate=0.5, **constant)
        prepare_trainer(trainer, hyperparameters=choice).train()
        return trainer.model.calls, trainer.optimizer.param_groups[0]["lr"]

    constant = {"lr_scheduler_type": "constant"}
    first = trainer_in(tmp_path / "first", learning_rate=0.25, **constant)
    (prepare_trainer(first) if is_prepared else first).train()
    with pytest.raises(MismatchError, match=r"lr was 0.25 and is now 0.5 .* hyperparameters="):
        rate_at_step_12(None)
    assert [rate_at_step_12("new"), rate_at_step_12("saved")] == [(2, 0.5), (2, 0.25)]
    assert trains(tmp_path / "new", max_steps=14, learning_rate=0.5, **constant)[0] == 2


def test_a_new_launch_that_asks_for_another_start_is_refused(tmp_path, out):
    folder = tmp_path / "new"
    trains(folder)
    for asked in (False, folder / "checkpoint-4", out / "checkpoint-8"):
        with pytest.raises(MismatchError, match="a training that was launched differently"):
            trains(folder, asked, max_steps=12)
    assert trains(folder, folder / "checkpoint-10", max_steps=12)[0] == 2
    assert [trains(tmp_path / "fresh", False, max_steps=n)[0] for n in (10, 12)] == [10, 2]


def test_a_checkpoint_without_the_optimizer_is_taken_only_if_the_script_names_it(tmp_path):
    trains(tmp_path, save_only_model=True)
    with pytest.raises(StateLostError, match="checkpoint-10 lacks the optimizer's state"):
        trains(tmp_path, max_steps=12)
    assert trains(tmp_path, tmp_path / "checkpoint-10", max_steps=12)[0] == 2


def test_a_restart_passes_over_the_checkpoint_of_another_run(tmp_path):
    with as_run("other"):
        trains(tmp_path / "other", max_steps=12)
    with as_run("ours"):
        trains(tmp_path / "ours")
        shutil.copytree(tmp_path / "other/checkpoint-12", tmp_path / "ours/checkpoint-12")
        shutil.rmtree(tmp_path / "ours/checkpoint-10")
        assert trains(tmp_path / "ours")[0] == 2


def test_another_script_does_not_go_on_in_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trains("trainer_output")
    monkeypatch.setattr(sys, "argv", ["other.py"])
    with pytest.raises(MismatchError, match=r"Give other.py an output_dir of its own"):
        trains("trainer_output")


def test_the_place_in_the_data_of_more_ranks_is_reset_only_if_the_script_allows_it(tmp_path):
    trains(tmp_path)
    saved = torch.load(file := tmp_path / "checkpoint-10" / "rng_state.pth", weights_only=False)
    saved["torchrun_resilient"]["layout"][0] = 2
    torch.save(saved, file)
    with pytest.raises(MismatchError, match=r"saved by 2 ranks.* reset=\['data'\]"):
        trains(tmp_path, max_steps=12)
    assert trains(tmp_path, max_steps=12, prepared={"reset": ["data"]})[0] == 2


def test_ranks_that_would_each_train_alone_are_refused(tmp_path, monkeypatch):
    trainer = trainer_in(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="use_cpu=True"):
        prepare_trainer(trainer)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"this is a PosixPath. .* use elastic_agent.State"):
        prepare_trainer(Path())
    with pytest.raises(ValueError, match="overhead is 2"):
        prepare_trainer(None, overhead=2)


def test_a_resumption_that_the_probe_has_missed_is_not_taken_for_a_start_from_0(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(trainers.handle, "has_resumed", False)

    def last_seen_in(folder):
        seen, trainer = [], trainer_in(folder)
        trainer.model.register_forward_hook(
            lambda *_: seen.append(trainers.position(sys._getframe()))
        )
        trainer.train()
        return seen[-1]

    trains(tmp_path / "first", max_steps=8)
    assert last_seen_in(tmp_path / "second") == (9, False)
    assert trains(tmp_path / "first")[0] == 2
    assert last_seen_in(tmp_path / "third") == (9, True)


def test_a_callbacks_own_files_do_not_make_a_checkpoint_torn(out):
    for name in ("ema.pt", "model_card.bin", "sampler.pth", "notes.safetensors"):
        (out / "checkpoint-10" / name).write_bytes(pickle.dumps({}))
    assert trains(out)[0] == 0


def test_a_training_whose_checkpoints_are_all_torn_does_not_start_over(out):
    for file in out.glob("*/optimizer.pt"):
        os.truncate(file, 100)
    with pytest.raises(
        StateLostError, match=r"none is complete.* delete .*-10 and the 2 before it"
    ):
        trains(out)


def test_a_checkpoint_with_our_part_still_serves_a_trainer_that_is_not_prepared(tmp_path):
    _, weights = trains(tmp_path)
    trainer = trainer_in(tmp_path)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert [p.tolist() for p in trainer.model.parameters()] == weights


def test_of_a_peft_model_what_is_frozen_and_changes_is_taken():
    from elastic_agent.runtime.frameworks.hugging_face_state import ChangingWeights

    names = ("base", "merged", "default", "teacher")
    model = torch.nn.ModuleDict({name: torch.nn.Linear(300, 3, bias=False) for name in names})
    model.peft_config = {"default": None, "teacher": None}
    model.requires_grad_(False).default.requires_grad_()
    weights = ChangingWeights(model)
    model.merged.weight.data[1, 7] += 1
    assert set(weights.state_dict()) == {f"{name}.weight" for name in names[1:]}
