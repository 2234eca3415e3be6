"""A GPT-2 under Hugging Face's `Trainer` that notes the time of every step. It never ends."""

import argparse
import os
import time

import torch
import transformers
from step import note

import elastic_agent

GPU_SECONDS = 0.1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prepared", action="store_true")
parser.add_argument("--waiting", action="store_true", help="a large state, and steps that sleep")
args = parser.parse_args()


class Timer(transformers.TrainerCallback):
    ended = None

    def on_step_end(self, _, state, control, **__):
        if args.waiting:
            time.sleep(GPU_SECONDS)  # as a host does while its GPU works
            for tensor in model.ballast.buffers():
                tensor[0] += 1  # so that no tensor is as it was in the last snapshot
        began, self.ended = self.ended, time.monotonic()
        if began and state.is_world_process_zero:
            note("step", step=state.global_step, seconds=self.ended - began)


transformers.set_seed(0)
width, layers = (16, 1) if args.waiting else (128, 4)
config = transformers.GPT2Config(
    vocab_size=512, n_embd=width, n_layer=layers, n_head=2, bos_token_id=0, eos_token_id=0
)
model, lines = transformers.GPT2LMHeadModel(config), torch.randint(512, (100_000, 32))
model.ballast = torch.nn.Module()
for part in range(20 * args.waiting):
    model.ballast.register_buffer(f"part{part}", torch.full((6_250_000,), float(part)))
arguments = transformers.TrainingArguments(
    f"out-{os.environ['TORCHELASTIC_RUN_ID']}",
    max_steps=10**6,
    per_device_train_batch_size=4,
    save_strategy="no",
    use_cpu=True,
    ddp_broadcast_buffers=False,
    disable_tqdm=True,
    report_to="none",
)
dataset = torch.utils.data.StackDataset(input_ids=lines, labels=lines)
trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[Timer])
if args.prepared:
    trainer = elastic_agent.prepare_trainer(trainer)
trainer.train()
