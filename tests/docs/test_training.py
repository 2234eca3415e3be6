"""The guides to a training script, its checkpoints, and changes to it."""

import functools
import re
import shutil

import pytest
import torch
from torch.optim import lr_scheduler

import elastic_agent
from elastic_agent.runtime.checkpoints.parts import MismatchError
from examples.train import build_model, fingerprint
from tests.support.cluster import until
from tests.support.reader import Reader
from tests.support.resumes import as_a_new_process

pytestmark = pytest.mark.docs


@pytest.fixture(autouse=True)
def in_the_readers_folder(cluster, monkeypatch):
    """Fragments of Python run in this process, where torch is already imported."""
    monkeypatch.chdir(cluster.folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cluster.env["CUDA_VISIBLE_DEVICES"] = ""


def run(fragment, **names):
    names |= {"torch": torch, "elastic_agent": elastic_agent}
    exec(fragment, names)
    return names


def final_weights(output):
    return re.search(r"final weights: (\w+)", output)[1]


def test_an_unchanged_script_resumes_from_its_own_checkpoint(cluster):
    with Reader(cluster, "how-to/unchanged-script.md") as reader:
        output = reader.follow("Try a complete script")

    assert re.findall(r"starting at step (\d+)", output) == ["0", "20"]
    assert sorted(path.name for path in (cluster.folder / "ckpt").iterdir()) == [
        f"step-{step:09d}-restart-{restarts:04d}.pt"
        for step, restarts in [(10, 0), (20, 0), (30, 1), (40, 1)]
    ]


def test_a_loop_with_a_state_resumes_from_memory_and_ends_with_the_same_weights(cluster):
    # On a busy machine, snapshots are so far apart that the step can have one digit.
    with Reader(cluster, "how-to/own-loop.md", {"restored step 55": "restored step ..."}) as reader:
        reader.follow("Add the three calls")
        undisturbed = reader.follow("Check that a fault changes nothing", count=1)
        recovered = reader.follow("Check that a fault changes nothing")

    assert final_weights(recovered) == final_weights(undisturbed)
    assert "1600 samples" in recovered


def test_the_survivor_of_a_recoverable_function_keeps_its_process(cluster):
    with Reader(cluster, "how-to/recoverable.md") as reader:
        reader.follow("Move the training into a function")
        output = reader.follow("Check that the survivor keeps its process")

    def processes(rank):
        return set(re.findall(rf"rank {rank} starts at step \d+ in process (\d+)", output))

    assert (len(processes(0)), len(processes(1))) == (1, 2)
    assert output.count("rank 0 loads its data") == 1


@pytest.mark.filterwarnings("ignore")
def test_a_job_resumes_goes_back_and_is_exported(cluster):
    with Reader(cluster, "how-to/checkpoints.md") as reader:
        reader.follow("Save regularly")
        resumed = reader.follow("Resume a stopped job")
        repeated = reader.follow("Go back to an earlier checkpoint")
        assert "restored step 100" in resumed and "restored step 100" in repeated
        assert final_weights(repeated) == final_weights(resumed)

        trainers = "Go back with a prepared trainer"
        check_going_back(reader.take(trainers), hugging_face_names)
        check_going_back(reader.take(trainers), lightning_names)

        reader.follow("Export the weights", count=1)
        for _ in ("the exported file", "the step's folder"):
            net = run(reader.take("Export the weights"), net=build_model())["net"]
            assert fingerprint(net) == final_weights(resumed)

        assert "restored step 200" in reader.follow("Change the number of ranks")
    assert (cluster.folder / "ckpt" / "step-000000220").is_dir()


def check_going_back(fragment, names_for):
    def steps_of(text):
        as_a_new_process()
        run(text, **names_for(steps := []))
        return steps

    in_the_old_folder = fragment.replace('"out-retry"', '"out"')
    first_launch = re.sub(r'(, )?(resume_from_checkpoint|ckpt_path)=".*"', "", in_the_old_folder)
    assert steps_of(first_launch) == list(range(100))
    with pytest.raises(MismatchError):
        steps_of(in_the_old_folder)
    assert steps_of(fragment) == list(range(40, 100))
    assert steps_of(fragment.replace("max_steps=100", "max_steps=110")) == list(range(100, 110))
    shutil.rmtree("out")
    shutil.rmtree("out-retry")


def hugging_face_names(steps):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class NoteSteps(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            steps.append(state.global_step)

    return {
        "TrainingArguments": functools.partial(TrainingArguments, use_cpu=True, report_to="none"),
        "Trainer": functools.partial(Trainer, callbacks=[NoteSteps()]),
        "model": ModelWithLoss(1, 1),
        "dataset": [{"x": torch.ones(1)}] * 1000,
    }


class ModelWithLoss(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def lightning_names(steps):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            steps.append(self.global_step)
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return {
        "Trainer": functools.partial(lightning.Trainer, accelerator="cpu", logger=False),
        "ModelCheckpoint": lightning.pytorch.callbacks.ModelCheckpoint,
        "model": Model(),
        "loader": torch.utils.data.DataLoader(torch.ones(200, 1)),
    }


EDITABLE = """
import itertools, time
import elastic_agent

{creation}
with state:
    first_step = state.restore(progress={{}})
    print("the {version} code starts at step", first_step, flush=True)
    for step in itertools.count(first_step):
        {body}
        state.commit(step + 1)
"""


def test_an_edit_is_deployed_a_broken_one_is_undone_and_the_job_is_rolled_back(cluster):
    cluster.env |= {"PET_RDZV_ENDPOINT": cluster.endpoint, "PET_RDZV_ID": cluster.job_id}
    with Reader(cluster, "how-to/roll-back.md", {"llama": cluster.job_id}) as reader:
        creation = reader.take("Keep checkpoints to go back to")
        for step in range(900, 1500, 100):
            with run(creation)["state"] as state:
                state.restore(progress={})
                state.commit(step)
        agent = check_edits(cluster, creation)

        reader.follow("Roll back", count=1, may_fail=True)
        reader.follow("Roll back")
        until(lambda: "the update of step 1001 is skipped" in agent.output, "the first skip")
        assert "the second code starts at step 1000" in agent.output
        reader.follow("Skip bad batches automatically")

    assert elastic_agent.RestartPolicy.load("policy.yaml").bad_steps.action == "skip"
    assert cluster.status()["budget_used"] == 0


def check_edits(cluster, creation):
    def edit(version, body="time.sleep(0.02)"):
        cluster.write("train.py", EDITABLE.format(creation=creation, version=version, body=body))

    def starts():
        return re.findall(r"the (\w+) code starts at step (\d+)", agent.output)

    edit("first")
    cluster.size, cluster.script = 1, ["train.py"]
    agent = cluster.start("gpu-01")
    replace = {"etcd1:2379": cluster.endpoint, "job1": cluster.job_id}
    with Reader(cluster, "how-to/deploy-an-edit.md", replace) as reader:
        until(starts, "the first round")
        edit("second")
        reader.follow("Deploy")
        edit("broken", "print(los)")
        reader.follow("If the edit fails", may_fail=True)
        until(lambda: len(starts()) == 4, "the rollback")

    versions, steps = zip(*starts(), strict=True)
    assert versions == ("first", "second", "broken", "second")
    assert int(steps[0]) < int(steps[1]) < int(steps[2]) == int(steps[3])
    return agent


@pytest.mark.filterwarnings("ignore")
def test_the_learning_rate_that_wins_is_the_one_that_the_page_names(cluster):
    with Reader(cluster, "how-to/change-learning-rate.md") as reader:
        check_state(reader.take("With `State`"))
        check_state_with_a_scheduler(*(reader.take("With a scheduler") for _ in range(2)))
        own = "In a script that loads its own checkpoints"
        check_own_checkpoints(reader.take(own), reader.take(own))
        check_hugging_face(reader.take("With a prepared trainer"))


def rate_of(optimizer):
    return pytest.approx(optimizer.param_groups[0]["lr"])


def objects_at(steps, rate=0.01, *, has_scheduler=True):
    net = torch.nn.Linear(1, 1)
    objects = {"net": net, "optimizer": torch.optim.AdamW(net.parameters(), lr=rate)}
    if has_scheduler:
        objects["scheduler"] = lr_scheduler.CosineAnnealingLR(objects["optimizer"], T_max=100)
        for _ in range(steps):
            objects["scheduler"].step()
    return objects


def save_step_50(**options):
    """Leave the checkpoint of a job that was launched with a rate of 0.01."""
    shutil.rmtree("ckpt", ignore_errors=True)
    with elastic_agent.State("ckpt") as state:
        state.restore(**objects_at(50, **options))
        state.commit(50)


def resume(fragment):
    names = run(fragment, net=torch.nn.Linear(1, 1))
    names["state"].close()
    assert names["first_step"] == 50
    return names


def check_state(fragment):
    save_step_50(has_scheduler=False)
    with pytest.raises(MismatchError, match=r"^lr was 0.01 and is now 0.001"):
        resume(fragment.replace(', hyperparameters="new"', ""))
    assert rate_of(resume(fragment.replace('"new"', '"saved"'))["optimizer"]) == 0.01
    assert rate_of(resume(fragment)["optimizer"]) == 0.001


def check_state_with_a_scheduler(fragment, extension):
    save_step_50()
    names = resume(fragment.replace("T_max=100", "T_max=200"))
    optimizer, scheduler = names["optimizer"], names["scheduler"]
    assert (rate_of(optimizer), scheduler.T_max) == (0.0005, 100)
    scheduler.step()
    assert rate_of(optimizer) == objects_at(51, 0.001)["optimizer"].param_groups[0]["lr"]

    run(extension, scheduler=scheduler)
    for _ in range(51, 199):
        scheduler.step()
    assert 0 < optimizer.param_groups[0]["lr"] < 1e-6


def check_own_checkpoints(without_scheduler, with_scheduler):
    def load(fragment, saved, **options):
        checkpoint = {name: one.state_dict() for name, one in saved.items()}
        objects = objects_at(0, 0.001, **options)
        run(fragment, checkpoint=checkpoint, **objects)
        return objects

    saved, only_the_load = objects_at(50, has_scheduler=False), without_scheduler.splitlines()[0]
    assert rate_of(load(only_the_load, saved, has_scheduler=False)["optimizer"]) == 0.01
    assert rate_of(load(without_scheduler, saved, has_scheduler=False)["optimizer"]) == 0.001

    once = load(with_scheduler, objects_at(50))
    twice = load(with_scheduler, once)
    assert rate_of(once["optimizer"]) == 0.0005 and rate_of(twice["optimizer"]) == 0.0005


def check_hugging_face(fragment):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class TrainUntilStep50AndThenOneStep(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            rates[state.global_step] = optimizer.param_groups[0]["lr"]

        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step >= 50

    def launch(text):
        as_a_new_process()
        callbacks = [TrainUntilStep50AndThenOneStep()]
        run(
            text,
            TrainingArguments=functools.partial(TrainingArguments, use_cpu=True, report_to="none"),
            Trainer=functools.partial(Trainer, callbacks=callbacks),
            model=ModelWithLoss(1, 1),
            dataset=[{"x": torch.ones(1)}] * 800,
        )

    rates = {}
    unasked = fragment.replace(', hyperparameters="new"', "")
    launch(unasked.replace("=0.001", "=0.01"))
    with pytest.raises(MismatchError, match=r"^lr was 0.01 and is now 0.001"):
        launch(unasked)
    launch(fragment)
    assert (rates[0], rates[50]) == pytest.approx((0.01, 0.0005))

    unprepared = re.sub(r".*prepare_trainer.*", "", fragment)
    launch(unprepared.replace("train()", 'train("out/checkpoint-50")'))
    assert rates[50] == pytest.approx(0.005)
