"""A Hugging Face `Trainer` that resumes correctly. It trains a tiny GPT-2, and downloads nothing.

`resume_from_checkpoint=True` takes the folder with the highest number, even if a kill has left it
half written, and fails if there is none. So each checkpoint is marked when it is whole.
"""

import argparse
import gc
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from train import ALPHABET, fingerprint, let_ranks_share_gpus, load_text
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

MARK = "whole"


class MarkWhole(TrainerCallback):
    def on_save(self, args, state, control, **_) -> None:
        dist.barrier()  # Every rank writes its own random state.
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", MARK).touch()
            # Not `save_total_limit`, which may remove the last whole one before this is marked.
            for old in whole_checkpoints(args.output_dir)[:-2]:
                (old / MARK).unlink()
                shutil.rmtree(old)


def whole_checkpoints(folder: str) -> list[Path]:
    marks = Path(folder).glob(f"checkpoint-*/{MARK}")
    return sorted((mark.parent for mark in marks), key=lambda path: int(path.name.split("-")[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint-dir", default="checkpoints")
    args = parser.parse_args()

    let_ranks_share_gpus()
    arguments = TrainingArguments(
        args.checkpoint_dir,
        max_steps=args.steps,
        save_steps=20,
        use_cpu=not torch.cuda.is_available(),
        ddp_backend=None if torch.cuda.is_available() else "gloo",
        ddp_find_unused_parameters=True,  # for bit-identical weights; see train.py
        disable_tqdm=True,
        report_to="none",
    )
    set_seed(0)
    config = GPT2Config(
        vocab_size=ALPHABET,
        n_positions=32,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    lines = load_text()[: 32 * 4096].view(-1, 32)
    dataset = torch.utils.data.StackDataset(input_ids=lines, labels=lines)
    trainer = Trainer(
        GPT2LMHeadModel(config), arguments, train_dataset=dataset, callbacks=[MarkWhole]
    )

    last = next(map(str, reversed(whole_checkpoints(args.checkpoint_dir))), None)
    if os.environ["RANK"] == "0":
        print(f"resuming from {last}" if last else "no checkpoint: starting at step 0", flush=True)
    trainer.train(resume_from_checkpoint=last)
    if trainer.is_world_process_zero():
        print(f"final weights: {fingerprint(trainer.model)}", flush=True)
    del trainer  # On gloo, DDP can deadlock if it outlives its process group.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
