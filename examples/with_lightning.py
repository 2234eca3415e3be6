"""Train a small model with a Lightning `Trainer` that resumes automatically after a fault.

The only line that torchrun-resilient needs is the call of `prepare_trainer`.
See docs/how-to/lightning.md.
"""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from train import BATCH, CONTEXT, build_model, fingerprint, let_ranks_share_gpus, load_text

import elastic_agent


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = build_model()

    def training_step(self, windows: torch.Tensor, _: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(windows[:, :-1]), windows[:, -1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint-dir", default="checkpoints")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Model()
    let_ranks_share_gpus()
    workers = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        # Lightning cannot share a GPU between workers, so use CPUs if there are too few GPUs.
        accelerator="gpu" if torch.cuda.device_count() >= workers else "cpu",
        max_steps=args.steps,
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=workers,
        strategy=DDPStrategy(find_unused_parameters=True),  # for bit-identical resumes
        callbacks=[ModelCheckpoint(args.checkpoint_dir, every_n_train_steps=20)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer = elastic_agent.prepare_trainer(trainer)
    windows = load_text().unfold(0, CONTEXT + 1, 1)
    trainer.fit(model, torch.utils.data.DataLoader(windows, BATCH, shuffle=True))

    if trainer.is_global_zero:
        print(f"final weights: {fingerprint(model)}", flush=True)


if __name__ == "__main__":
    main()
