"""A tiny model with dropout under Lightning, in shuffled epochs of 13 steps."""

import argparse
import hashlib
import os
import signal  # noqa: F401 (for orders)

import lightning
import torch
from journal import OVERHEAD, Steps, again_unchanged, note
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from spoiling import Spoiler
from torch.distributed.fsdp import FullyShardedDataParallel

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--unchanged", action="store_true", help="without prepare_trainer")
parser.add_argument("--sharded", action="store_true", help="with ModelParallelStrategy and FSDP2")
parser.add_argument("--fsdp", action="store_true", help="with FSDPStrategy")
parser.add_argument("--save-steps", type=int)
parser.add_argument("--keep-from", type=int, help="keep one checkpoint, and all from this step")
parser.add_argument("--raises", action="store_true", help="at a NaN, and saves on an exception")
parser.add_argument("--folder", default="out")
args = parser.parse_args()
spoiler = Spoiler(args.folder, is_undisturbed=args.unchanged)


class Observer(lightning.Callback):
    steps = Steps()

    def on_fit_start(self, *_):
        spoiler.note_checkpoints()

    def on_train_batch_start(self, trainer, *_):
        self.steps.begin(trainer.global_step)
        if args.keep_from:
            saver.save_top_k = 1 if trainer.global_step < args.keep_from else -1
            if trainer.is_global_zero and trainer.global_step == 2:  # a save by one rank alone
                trainer.strategy.save_checkpoint(model.state_dict(), "export.pt")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if args.raises and not module.net[0].weight.isfinite().all():
            raise FloatingPointError("the training has diverged")
        if index % 2 or trainer.is_last_batch:
            trainer.should_stop = self.steps.end(trainer.global_step)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1)
        self.net, self.evaluated = torch.nn.Sequential(*layers), []

    def configure_model(self):
        if args.sharded:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, _):
        loss = (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()
        return spoiler.spoil(self.global_step + 1, loss)

    def on_before_optimizer_step(self, optimizer):
        if self.global_step + 1 in spoiler.omitted:
            optimizer.zero_grad()

    def validation_step(self, *_):
        if not self.trainer.sanity_checking:
            self.evaluated.append(self.global_step)

    def on_save_checkpoint(self, checkpoint):
        note("snapshot")
        checkpoint["evaluated"] = self.evaluated

    def on_load_checkpoint(self, checkpoint):
        self.evaluated = checkpoint["evaluated"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class FSDPOnCPUs(FSDPStrategy):
    """Lightning allows its own class only on GPUs."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)


torch.manual_seed(0)
model, data = Model(), torch.randn(100, 8)
strategy, callbacks = DDPStrategy(find_unused_parameters=True), [Observer()]
if args.sharded:
    strategy = ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)
elif args.fsdp:
    strategy = FSDPOnCPUs(state_dict_type="sharded")  # On CPUs, a full one crashes torch.
if args.sharded or args.fsdp:
    callbacks.append(
        ModelCheckpoint(args.folder, "only", every_n_train_steps=8, enable_version_counter=False)
    )
if args.save_steps:
    every = {"every_n_train_steps": args.save_steps, "auto_insert_metric_name": False}
    callbacks.append(saver := ModelCheckpoint(args.folder, "step-{step}", **every))
if args.raises:
    callbacks.append(OnExceptionCheckpoint(args.folder))
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy=strategy,
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_epochs=1000,
    accumulate_grad_batches=2,
    default_root_dir=args.folder,
    callbacks=callbacks,
    enable_checkpointing=len(callbacks) > 1,
    enable_progress_bar=False,
    enable_model_summary=False,
)
if not args.unchanged:
    trainer = elastic_agent.prepare_trainer(trainer, overhead=OVERHEAD)
loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)
trainer.fit(model, loader, torch.utils.data.DataLoader(data[:2], batch_size=2))

with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
    whole = (getattr(p, "full_tensor", p.detach)().detach() for p in model.parameters())
    weights = b"".join(tensor.numpy().tobytes() for tensor in whole)
note("ended", weights=hashlib.sha256(weights).hexdigest(), evaluated=model.evaluated)
if not args.unchanged:
    again_unchanged()
