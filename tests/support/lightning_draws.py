"""A tiny Lightning training in a set-up that is drawn from a seed."""

import random
from dataclasses import dataclass, field

import lightning.pytorch as lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from torch.optim import lr_scheduler

from elastic_agent import prepare_trainer
from tests.support.resumes import (
    LOADERS,
    WORKERS,
    Killed,
    as_a_new_process,
    loader_of,
    stop_workers,
)

SAVING = {
    "never": None,
    "each epoch": {},
    "each step": {"every_n_train_steps": 1},
    "third step": {"every_n_train_steps": 3, "save_last": True},
    "best": {"monitor": "val", "save_on_train_epoch_end": False, "save_last": True},
}


@dataclass
class Setup:
    loaders: list = field(default_factory=lambda: ["shuffled"])
    mode: str = "max_size_cycle"
    noisy: str | None = None
    workers: str | None = None
    scheduler: str | None = None
    callbacks: list = field(default_factory=list)
    saving: str = "never"
    options: dict = field(default_factory=lambda: {"max_epochs": 3})  # for the trainer

    @classmethod
    def drawn(cls, seed, saving):
        draw = random.Random(seed)
        pick = draw.choice
        loaders = draw.choices([*LOADERS, "stateful stream", "hand-made"], k=pick([1, 1, 2]))
        chosen = draw.sample(list(CALLBACKS), pick([0, 1, 2]))
        options = {} if "accumulation" in chosen else {"accumulate_grad_batches": pick([1, 2, 3])}
        options |= pick([{"max_epochs": 4}, {"max_epochs": 4, "max_steps": 14}])
        options |= pick([{}, {}, {"val_check_interval": 6}])
        options |= pick([{}, {}, {"reload_dataloaders_every_n_epochs": 2}])
        options |= pick([{}, {}, {"limit_train_batches": 9}, {"num_sanity_val_steps": 0}])
        workers = pick(WORKERS)
        if workers == "persistent":  # Batches that are fetched and dropped move their generators.
            options.pop("limit_train_batches", None)
            options.pop("reload_dataloaders_every_n_epochs", None)
            loaders = loaders[:1]
        schedulers = [None, "step", "epoch", "plateau", "plateau of training", "plateau by step"]
        return cls(
            loaders,
            pick(["max_size_cycle", "min_size", "max_size"]),
            pick([None, "torch", "python", "numpy"]),
            workers,
            pick(schedulers[:3] if "averaging" in chosen else schedulers),
            [name for name in chosen if name == "averaging"] or chosen,
            pick(saving),
            options,
        )


class Shrink(lightning.Callback):
    """The hook must take effect once in each epoch, and draws what the epoch's batches use."""

    def on_train_epoch_start(self, trainer, module):
        module.head.weight.data.mul_(0.9)
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        module.note = str(torch.rand(()).item())


class Thaw(lightning.Callback):
    def setup(self, trainer, module, stage):
        module.bias.requires_grad_(False)

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].add_param_group({"params": [module.bias.requires_grad_()]})
            module.dropout.p = 0.2
            for config in trainer.lr_scheduler_configs:
                for name in ("base_lrs", "min_lrs"):
                    getattr(config.scheduler, name, []).append(0.0)


CALLBACKS = {
    "shrink": Shrink,
    "thaw": Thaw,
    "finetuning": lambda: callbacks.BackboneFinetuning(2, backbone_initial_ratio_lr=0.01),
    "early stop": lambda: callbacks.EarlyStopping("val", min_delta=100, patience=2),
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 2, 2: 3}),
    "averaging": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2),
}


class Module(lightning.LightningModule):
    def __init__(self, setup, events):
        super().__init__()
        self.drawn, self.record = setup, events.note
        self.backbone, self.head = torch.nn.Linear(1, 8), torch.nn.Linear(8, 1)
        self.bias, self.dropout = torch.nn.Parameter(torch.zeros(())), torch.nn.Dropout()
        self.register_buffer("average", torch.zeros(()))
        self.mean, self.losses, self.note = torchmetrics.MeanMetric(), [], "0"

    def loss(self, x):
        hidden = self.dropout(self.backbone(x / 20).tanh())
        return (self.head(hidden) + self.bias - x.cos() - float(self.note)).square().mean()

    def event(self, kind, *details):
        self.record(kind, self.current_epoch, self.trainer.fit_loop.batch_idx, *details)

    def training_step(self, batch, index):
        x = torch.cat([part for part in batch if part is not None])
        self.event("batch", index, self.global_step, tuple(x.flatten().tolist()))
        self.log("loss", loss := self.loss(x), on_epoch=True, on_step=True, batch_size=1)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, batch, _):
        self.log("val", self.loss(batch), batch_size=1)

    def on_train_start(self):
        self.record("start")

    def on_train_epoch_start(self):
        self.record("epoch start", self.current_epoch)

    def on_train_batch_end(self, outputs, *_):
        self.average.lerp_(outputs["loss"], 0.1)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.event("validated", self.trainer.callback_metrics["val"].item())

    def on_train_epoch_end(self):
        self.event("epoch end", torch.stack(self.losses).mean().item())
        self.losses.clear()

    def on_train_end(self):
        self.record("end", self.current_epoch, self.global_step)

    def train_dataloader(self):
        setup, sizes = self.drawn, (21, 14 + 2 * random.randrange(2))
        loaders = [
            loader_of(kind, size, noisy=setup.noisy, workers=setup.workers)
            for kind, size in zip(setup.loaders, sizes, strict=False)
        ]
        return CombinedLoader(loaders, setup.mode)

    def val_dataloader(self):
        workers = self.drawn.workers if self.drawn.workers == "persistent" else None
        return loader_of("shuffled", 2, noisy=None, workers=workers)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)
        if (kind := self.drawn.scheduler) is None:
            return optimizer
        if kind in ("step", "epoch"):
            config = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": kind}
        else:
            config = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.3)}
            config |= {
                "plateau": {"monitor": "val"},
                "plateau of training": {"monitor": "mean"},
                "plateau by step": {"monitor": "loss_step", "interval": "step"},
            }[kind]
        return {"optimizer": optimizer, "lr_scheduler": config}


class Logger(lightning.loggers.Logger):
    name = version = "test"

    def __init__(self, events):
        self.record = events.note

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.record("logged", step, tuple(sorted(metrics.items())))


def train(setup, folder, events, *, is_prepared=True):
    """Return what the training ends with, or None if it was killed."""
    as_a_new_process()
    chosen = [CALLBACKS[name]() for name in setup.callbacks]
    if (saving := SAVING[setup.saving]) is not None:
        chosen.append(callbacks.ModelCheckpoint(folder, **saving))
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        callbacks=chosen,
        logger=Logger(events),
        log_every_n_steps=2,
        enable_checkpointing=saving is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        **setup.options,
    )
    module = Module(setup, events)
    try:
        (prepare_trainer(trainer) if is_prepared else trainer).fit(module)
    except Killed:
        return None
    finally:
        if setup.workers:
            stop_workers()
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}
