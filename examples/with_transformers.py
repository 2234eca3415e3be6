"""Train a tiny GPT-2 with a Hugging Face `Trainer` that resumes automatically after a fault.

The only line that torchrun-resilient needs is the call of `prepare_trainer`. Nothing is downloaded.
See docs/how-to/hugging-face.md.
"""

import argparse
import gc

import torch
import torch.distributed as dist
from train import ALPHABET, fingerprint, let_ranks_share_gpus, load_text
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import elastic_agent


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
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_backend=None if torch.cuda.is_available() else "gloo",
        ddp_find_unused_parameters=True,  # Only bit-identical resumes need this.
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
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset)
    trainer = elastic_agent.prepare_trainer(trainer)
    trainer.train()

    if trainer.is_world_process_zero():
        print(f"final weights: {fingerprint(trainer.model)}", flush=True)
    del trainer  # On gloo, DDP can deadlock if it outlives its process group.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
