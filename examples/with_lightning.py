"""A Lightning script that resumes correctly. It trains the model of `train.py`.

Two things need care. A checkpoint must get its name only when it is whole. And Lightning does not
restore a data loader's position or the random state, so here both follow from the step.
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from train import BATCH, CONTEXT, build_model, fingerprint, let_ranks_share_gpus, load_text


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.partial", "wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.text = build_model(), load_text()

    def training_step(self, *_) -> torch.Tensor:
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)
        starts = torch.randint(len(self.text) - CONTEXT, (BATCH, 1))
        windows = self.text[starts + torch.arange(CONTEXT + 1)].to(self.device)
        return nn.functional.cross_entropy(self.net(windows[:, :-1]), windows[:, -1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint-dir", type=Path, default="checkpoints")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Model()
    let_ranks_share_gpus()
    workers = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        # Lightning never gives two workers of a node the same GPU.
        accelerator="gpu" if torch.cuda.device_count() >= workers else "cpu",
        max_steps=args.steps,
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=workers,
        strategy=DDPStrategy(find_unused_parameters=True),  # for bit-identical weights
        plugins=[AtomicCheckpointIO()],
        callbacks=[
            ModelCheckpoint(
                args.checkpoint_dir, "latest", every_n_train_steps=20, enable_version_counter=False
            )
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = args.checkpoint_dir / "latest.ckpt"
    if trainer.is_global_zero:
        print(
            f"resuming from {last}" if last.exists() else "no checkpoint: starting at step 0",
            flush=True,
        )
    trainer.fit(model, range(args.steps), ckpt_path=last if last.exists() else None)
    if trainer.is_global_zero:
        print(f"final weights: {fingerprint(model)}", flush=True)


if __name__ == "__main__":
    main()
