"""Which of Lightning's earlier trainings a launch goes on from."""

import sys

import pytest
import torch

from elastic_agent import prepare_trainer
from elastic_agent.runtime.checkpoints.parts import MismatchError
from tests.support.resumes import as_a_new_process

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Begins a new process in the working directory, and returns a function that calls `fit`."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, activation, rate):
            super().__init__()
            self.net, self.rate, self.rates = torch.nn.Linear(1, 1), rate, []
            self.activation = activation()

        def training_step(self, batch, _):
            self.rates.append(self.optimizers().param_groups[0]["lr"])
            return self.activation(self.net(batch)).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.rate)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(epochs=2, activation=torch.nn.ReLU, rate=1.0, *, dirpath=None, start=None, **options):
        """Return the rate of each step that is made. An epoch has two."""
        prepared = {
            name: options.pop(name) for name in ("hyperparameters", "reset") if name in options
        }
        saving = options.pop("saving", {})
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[
                lightning.pytorch.callbacks.ModelCheckpoint(dirpath, save_top_k=-1, **saving)
            ],
            enable_progress_bar=False,
            **options,
        )
        model, loader = Model(activation, rate), torch.utils.data.DataLoader(torch.ones(2, 1))
        prepare_trainer(trainer, **prepared).fit(model, loader, ckpt_path=start)
        return model.rates

    def begin(command="train.py"):
        as_a_new_process()
        monkeypatch.setattr(sys, "argv", command.split())
        return fit

    monkeypatch.chdir(tmp_path)
    return begin


@pytest.mark.parametrize("logger", [True, False])
def test_with_the_default_folders_only_the_same_experiment_goes_on(launch, logger):
    def steps(command, *arguments):
        return len(launch(command)(*arguments, logger=logger))

    assert steps("train.py --layers 2 --epochs 2") == 4
    assert steps("other.py --layers 2 --epochs 2") == 4
    assert steps("train.py --layers 3 --epochs 2") == 4
    assert steps("train.py --layers 2 --epochs 2", 2, torch.nn.Tanh) == 4
    assert steps("train.py --layers 2 --epochs 2") == 0
    assert steps("train.py --layers 2 --epochs 3", 3) == 2
    assert steps("other.py --layers 2 --epochs 4", 4) == 4


def test_a_default_root_dir_names_the_training_whatever_the_arguments(launch):
    assert len(launch("train.py --name a")(default_root_dir="one")) == 4
    assert len(launch("train.py --name b")(3, default_root_dir="one")) == 2


@pytest.mark.parametrize("dirpath", [None, "ckpt"])
def test_each_fit_of_a_script_goes_on_from_its_own_checkpoints(launch, dirpath):
    fit = launch()
    assert [len(fit(1, dirpath=dirpath)), len(fit(3, dirpath=dirpath))] == [2, 6]
    fit = launch()
    assert [len(fit(2, dirpath=dirpath)), len(fit(5, dirpath=dirpath))] == [2, 4]


def test_another_learning_rate_is_refused_until_one_is_said_to_win(launch):
    assert launch()() == [1, 1, 0.5, 0.5]
    with pytest.raises(MismatchError, match=r"lr was 1.0 and is now 4.0 in group 0 of optimizer 0"):
        launch()(3, rate=4.0)
    assert launch()(3, rate=4.0, hyperparameters="saved") == [0.25, 0.25]
    assert launch()(5, rate=4.0, hyperparameters="new") == [0.5, 0.5, 0.25, 0.25]
    assert launch()(6, rate=4.0) == [0.125, 0.125]


def test_an_earlier_ckpt_path_begins_a_new_training_or_is_refused(launch, tmp_path):
    launch()(3, dirpath="ckpt")
    first = str(tmp_path / "ckpt" / "epoch=0-step=2.ckpt")
    with pytest.raises(MismatchError, match=r"asks to resume from .*step=2.ckpt"):
        launch()(4, dirpath="ckpt", start=first)
    assert len(launch()(3)) == 6
    assert [len(launch()(epochs, start=first)) for epochs in (4, 5)] == [6, 2]


def test_the_middle_of_an_epoch_of_more_ranks_is_left_only_if_the_script_allows_it(launch):
    launch()(dirpath="ckpt", max_steps=3, saving={"every_n_train_steps": 3})
    saved = torch.load(file := "ckpt/epoch=1-step=3.ckpt")
    saved["torchrun_resilient"]["size"] = 2
    torch.save(saved, file)
    with pytest.raises(MismatchError, match=r"saved by 2 ranks.* reset=\['data'\]"):
        launch()(dirpath="ckpt")
    assert len(launch()(dirpath="ckpt", reset=["data"])) == 1
