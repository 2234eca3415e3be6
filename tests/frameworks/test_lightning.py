"""With no agent, where a prepared trainer has only its own checkpoints."""

import importlib
import os
import sys
from functools import partial

import pytest
import torch

from elastic_agent import prepare_trainer
from elastic_agent.runtime.frameworks import resumption
from elastic_agent.runtime.state import StateLostError

pytestmark = pytest.mark.long


class Killed(Exception):
    pass


@pytest.fixture
def package(request):
    return importlib.import_module(getattr(request, "param", "lightning.pytorch"))


def fit(package, root, *, until=None, ckpt_path=None, workers=0, kind="epochs", **saving):
    """As in a new process, 3 epochs of 5 batches. Return the batches that it has trained on."""
    seen = []

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            if self.global_step == until:
                raise Killed
            seen.append(batch.flatten().tolist())
            return self.net(batch).sum()

        def validation_step(self, *_):
            pass

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    resumption._trainings.clear()
    trainer = package.Trainer(
        accelerator="cpu",
        **{"max_steps": 15} if kind == "steps" else {"max_epochs": 3},
        default_root_dir=root,
        callbacks=[package.callbacks.ModelCheckpoint(**saving)],
        enable_progress_bar=False,
    )
    data = torch.arange(10.0).view(-1, 1)
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0)
    loader = torch.utils.data.DataLoader(data, 2, sampler=sampler, num_workers=workers)
    validation = torch.utils.data.DataLoader(data[:1]) if kind == "validated" else None
    try:
        prepare_trainer(trainer).fit(Model(), loader, validation, ckpt_path=ckpt_path)
    except Killed:
        assert until is not None
    return seen


@pytest.mark.parametrize(
    ("package", "workers", "kind"),
    [
        *(("lightning.pytorch", 0, kind) for kind in ("epochs", "steps", "validated")),
        pytest.param("pytorch_lightning", 1, "epochs", marks=pytest.mark.exhaustive),
        pytest.param("pytorch_lightning", 1, "steps", marks=pytest.mark.exhaustive),
        ("pytorch_lightning", 1, "validated"),
    ],
    indirect=["package"],
)
@pytest.mark.parametrize(("every", "resumes_at"), [(None, [5, 10]), (4, [8, 12]), (5, [5, 10])])
def test_it_goes_on_with_the_right_batch_from_an_earlier_version_folder(
    package, tmp_path, workers, kind, every, resumes_at
):
    run = partial(fit, package, workers=workers, kind=kind, every_n_train_steps=every)
    calm = run(tmp_path / "calm")
    assert run(tmp_path, until=9) == calm[:9]
    assert run(tmp_path, until=14) == calm[resumes_at[0] : 14]
    assert run(tmp_path) == calm[resumes_at[1] :]
    assert run(tmp_path) == calm[12 if every == 4 else 15 :]


def test_another_scripts_checkpoints_are_not_taken(package, tmp_path):
    fit(package, tmp_path / "other")
    (tmp_path / "other" / "lightning_logs").rename(tmp_path / "lightning_logs")
    assert len(fit(package, tmp_path)) == 15


def test_a_torn_last_checkpoint_is_passed_over(package, tmp_path, capsys):
    saving = {"dirpath": tmp_path / "ckpt", "save_last": True, "save_top_k": -1}
    fit(package, tmp_path, until=12, **saving)
    for name in ("last.ckpt", "epoch=1-step=10.ckpt"):
        os.truncate(tmp_path / "ckpt" / name, 2000)
    assert len(fit(package, tmp_path, ckpt_path="last", **saving)) == 10
    assert "last.ckpt is incomplete, and is skipped" in capsys.readouterr().err


def test_a_save_that_fails_leaves_the_file_before_it(package, tmp_path, monkeypatch):
    saving = {"dirpath": tmp_path, "filename": "only", "enable_version_counter": False}
    fit(package, tmp_path, until=7, **saving)

    def tear(self, checkpoint, path, **_):
        open(path, "w").close()
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(package.plugins.TorchCheckpointIO, "save_checkpoint", tear)
        fit(package, tmp_path, until=99, **saving)
    assert len(fit(package, tmp_path, **saving)) == 10


def test_checkpoints_may_be_in_an_object_store(package, tmp_path):
    folder = f"memory://{tmp_path.name}"
    fit(package, tmp_path, until=7, dirpath=folder)
    assert len(fit(package, tmp_path, dirpath=folder)) == 10


def test_a_training_whose_checkpoints_are_all_torn_does_not_start_over(package, tmp_path):
    fit(package, tmp_path, until=7, dirpath=tmp_path)
    os.truncate(tmp_path / "epoch=0-step=5.ckpt", 2000)
    with pytest.raises(StateLostError, match=r"none is complete.* delete .*step=5.ckpt"):
        fit(package, tmp_path, dirpath=tmp_path)


def test_checkpoints_of_only_the_weights_are_no_reason_to_fail(package, tmp_path):
    for _ in range(2):
        assert len(fit(package, tmp_path, dirpath=tmp_path, save_weights_only=True)) == 15


def test_a_strategy_that_we_do_not_know_is_refused(package):
    trainer = package.Trainer(accelerator="cpu")
    trainer._accelerator_connector.strategy = object()
    with pytest.raises(TypeError, match=r"has object. Leave the call out"):
        prepare_trainer(trainer)


OWN_PROCESSES = """
import sys, lightning, torch, elastic_agent

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, batch, _):
        print(f"<{self.global_step}>", flush=True)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=int(sys.argv[2]),
        default_root_dir="out",
    )
    trainer = elastic_agent.prepare_trainer(trainer)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
"""


def test_lightning_may_start_the_processes_itself(cluster):
    script = cluster.write("own.py", OWN_PROCESSES)
    assert cluster.execute(sys.executable, script, "ddp_spawn", "1").wait() == 0
    again = cluster.execute(sys.executable, script, "ddp", "2")
    assert again.wait() == 0
    assert [again.output.count(f"<{step}>") for step in range(5)] == [0, 0, 2, 2, 0]


def test_a_release_that_would_repeat_a_step_is_refused(package, monkeypatch):
    monkeypatch.setattr(package, "__version__", "2.4.0")
    with pytest.raises(RuntimeError, match=r"needs Lightning 2.5 or later"):
        prepare_trainer(package.Trainer(accelerator="cpu"))


def test_the_best_checkpoint_so_far_counts_in_a_new_version_folder(package, tmp_path):
    saving = {"monitor": "step", "mode": "min", "save_last": True}
    fit(package, tmp_path, until=7, **saving)
    fit(package, tmp_path, **saving)
    assert [path.name for path in tmp_path.rglob("epoch=*")] == ["epoch=0-step=5.ckpt"]
