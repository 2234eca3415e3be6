"""A tiny training under Hugging Face's `Trainer`, in a set-up that is drawn from a seed."""

import random
from dataclasses import dataclass, field

import torch
from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback, TrainingArguments
from transformers import Trainer as StockTrainer

from elastic_agent import prepare_trainer
from tests.support.resumes import (
    LOADERS,
    WORKERS,
    Killed,
    Numbers,
    as_a_new_process,
    loader_of,
    stop_workers,
)

SAVING = {
    "never": {"save_strategy": "no"},
    "each epoch": {"save_strategy": "epoch"},
    "each step": {"save_steps": 1, "save_total_limit": 1},
    "third step": {"save_steps": 3},
}


@dataclass
class Setup:
    loader: str = "default"
    is_prepared_by_accelerate: bool = True
    noisy: str | None = None
    workers: str | None = None
    callbacks: list = field(default_factory=list)
    saving: str = "never"
    options: dict = field(default_factory=lambda: {"max_steps": 26})  # for `TrainingArguments`

    @classmethod
    def drawn(cls, seed, saving):
        draw = random.Random(seed)
        pick = draw.choice
        loader = pick(["default", "by length", *LOADERS])
        options = {"gradient_accumulation_steps": pick([1, 2, 3])}
        options |= pick([{"max_steps": 17}, {"num_train_epochs": 3}][: 1 + (loader != "stream")])
        options |= pick([{"eval_strategy": "steps", "eval_steps": 4}, {"eval_strategy": "epoch"}])
        options |= {"lr_scheduler_type": pick(["linear", "cosine", "reduce_lr_on_plateau"])}
        options |= pick([{}, {}, {"eval_on_start": True}])
        chosen, workers = draw.sample(list(CALLBACKS), pick([0, 1, 2])), pick(WORKERS)
        if workers == "persistent":  # Batches that are fetched and dropped move their generators.
            chosen = [name for name in chosen if name != "short epochs"]
        return cls(
            loader,
            loader != "stateful" and pick([True, True, False]),
            pick([None, "torch", "python", "numpy"]),
            workers,
            chosen,
            pick(saving),
            options,
        )


class Shrink(TrainerCallback):
    """The hook must take effect once in each epoch, and draws what the epoch's batches use."""

    def on_epoch_begin(self, args, state, control, model, **_):
        model.head.weight.data.mul_(0.9)
        model.target = torch.rand(()).item()


class Freeze(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.backbone.requires_grad_(False)


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 3


CALLBACKS = {
    "shrink": Shrink,
    "freeze": Freeze,
    "short epochs": ShortEpochs,
    "early stop": lambda: EarlyStoppingCallback(2, 100.0),
}


class Recorder(TrainerCallback):
    def __init__(self, events):
        self.record = events.note

    def on_train_begin(self, *_, **__):
        self.record("start")

    def on_epoch_begin(self, args, state, control, **_):
        self.record("epoch start", state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.record("step", state.global_step, state.epoch)

    def on_epoch_end(self, args, state, control, **_):
        self.record("epoch end", state.global_step, state.epoch)

    def on_log(self, args, state, control, logs, **_):
        values = [item for item in logs.items() if "loss" in item[0] or "learning" in item[0]]
        self.record("logged", state.global_step, *values)

    def on_train_end(self, args, state, control, **_):
        self.record("end", state.global_step)


class Net(torch.nn.Module):
    def __init__(self, events):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(1, 8), torch.nn.Linear(8, 1)
        self.dropout, self.target, self.record = torch.nn.Dropout(), 0.0, events.note

    def forward(self, input_ids, labels=None):
        hidden = self.dropout(self.backbone(input_ids / 20).tanh())
        loss = (self.head(hidden) - input_ids.cos() - self.target).square().mean()
        if self.training:
            self.record("batch", tuple(input_ids.flatten().tolist()), loss.item())
        return {"loss": loss}


def as_inputs(x):
    return {"input_ids": x, "labels": x}


def train(setup, folder, events, *, is_prepared=True):
    """Return what the training ends with, or None if it was killed."""

    class Trainer(StockTrainer):
        def get_train_dataloader(self):
            if setup.loader in ("default", "by length"):
                return super().get_train_dataloader()
            details = {"noisy": setup.noisy, "workers": setup.workers, "form": as_inputs}
            loader = loader_of(setup.loader, 21, **details)
            return self.accelerator.prepare(loader) if setup.is_prepared_by_accelerate else loader

    as_a_new_process()
    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        logging_steps=5,
        metric_for_best_model="loss",
        train_sampling_strategy="group_by_length" if setup.loader == "by length" else "random",
        dataloader_num_workers=2 if setup.workers and setup.loader == "default" else 0,
        disable_tqdm=True,
        report_to="none",
        **SAVING[setup.saving] | setup.options,
    )
    trainer = Trainer(
        Net(events),
        arguments,
        train_dataset=Numbers(21, setup.noisy, as_inputs),
        eval_dataset=Numbers(2, None, as_inputs),
        callbacks=[*(CALLBACKS[name]() for name in setup.callbacks), Recorder(events)],
    )
    trainer.remove_callback(PrinterCallback)
    try:
        (prepare_trainer(trainer) if is_prepared else trainer).train()
    except Killed:
        return None
    finally:
        if setup.workers:
            stop_workers()
    history = [
        {key: value for key, value in entry.items() if not key.endswith(("runtime", "second"))}
        for entry in trainer.state.log_history
    ]
    return [p.tolist() for p in trainer.model.parameters()], history
