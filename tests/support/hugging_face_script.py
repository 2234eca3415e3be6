"""A tiny GPT-2 with dropout under Hugging Face's `Trainer`, in epochs of 13 steps."""

import argparse
import functools
import gc
import hashlib
import os
import signal  # noqa: F401 (for orders)
from pathlib import Path

import torch
import torch.distributed as dist
from journal import OVERHEAD, Steps, again_unchanged, at, note
from spoiling import Spoiler
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--unchanged", action="store_true", help="without prepare_trainer")
parser.add_argument("--resume-if-there", action="store_true", help="as such scripts often do")
parser.add_argument("--save-steps", type=int)
parser.add_argument("--keep-from", type=int, help="keep one checkpoint, and all from this step")
parser.add_argument("--deepspeed", help="its config file")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--trl", action="store_true", help="with its SFTTrainer")
parser.add_argument("--folder", default="out")
args = parser.parse_args()
spoiler, keep_from = Spoiler(args.folder, is_undisturbed=args.unchanged), args.keep_from


class Observer(TrainerCallback):
    steps = Steps()

    def on_train_begin(self, *_, **__):
        spoiler.note_checkpoints()

    def on_step_begin(self, args, state, control, **_):
        self.steps.begin(state.global_step)
        if keep_from:
            args.save_total_limit = 1 if state.global_step < keep_from else None

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 in spoiler.omitted:
            trainer.optimizer.step = lambda: delattr(trainer.optimizer, "step")

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = self.steps.end(state.global_step)


def spoil(module, _, output):
    if module.training and output.loss is not None:
        output["loss"] = spoiler.spoil(trainer.state.global_step + 1, output.loss)


def save(state, file, *others, torch_save=torch.save, **options):
    global saved_file
    torch_save(state, saved_file := file, *others, **options)
    at(f"saved-{os.path.basename(str(getattr(file, 'name', file)))}")


def parallelism():
    if args.deepspeed is None and not args.fsdp:
        return {"use_cpu": True}
    # accelerate has these two only for GPUs. Without one it would take each rank to be alone.
    from accelerate.state import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    if args.fsdp:
        return {"fsdp": True, "fsdp_config": {"version": 2}, "optim": "adamw_torch"}
    import deepspeed

    # On a CPU it would first compile an operator that only inference uses, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return {"deepspeed": args.deepspeed, "optim": "adamw_torch"}


def sft_trainer():
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTTrainer

    words = models.WordLevel({f"w{number}": number for number in range(64)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w0")
    return SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict({"input_ids": lines.tolist()}),
        eval_dataset=Dataset.from_dict({"input_ids": lines[:4].tolist()}),
        processing_class=tokenizer,
        callbacks=[Observer],
    )


make_arguments = TrainingArguments
if args.trl:
    from trl import SFTConfig

    make_arguments = functools.partial(SFTConfig, bf16=False, max_length=8)
torch.save = save
arguments = make_arguments(
    args.folder,
    max_steps=10_000,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_strategy="steps" if args.save_steps else "no",
    save_steps=args.save_steps or 1,
    save_total_limit=2,
    eval_strategy="steps",
    eval_steps=5,
    logging_steps=1000,
    ddp_find_unused_parameters=True,
    disable_tqdm=True,
    report_to="none",
    **parallelism(),
)
set_seed(0)
config = GPT2Config(
    vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model, lines = GPT2LMHeadModel(config), torch.randint(64, (100, 8))
model.register_state_dict_pre_hook(lambda *_: note("snapshot"))
if keep_from:
    model.register_forward_hook(spoil)
if args.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
if args.trl:
    trainer = sft_trainer()
else:
    trainer = Trainer(
        model,
        arguments,
        train_dataset=torch.utils.data.StackDataset(input_ids=lines, labels=lines),
        eval_dataset=torch.utils.data.StackDataset(input_ids=lines[:4], labels=lines[:4]),
        callbacks=[Observer],
    )
trainer.remove_callback(PrinterCallback)
if not args.unchanged:
    # Only with the default overhead is every snapshot's next step observed for the resume check.
    trainer = elastic_agent.prepare_trainer(trainer, overhead=0.02 if args.trl else OVERHEAD)
has_checkpoints = any(Path(args.folder).glob("checkpoint-*"))
trainer.train(resume_from_checkpoint=args.resume_if_there and has_checkpoints)

whole = (getattr(p, "full_tensor", p.detach)() for p in model.state_dict().values())
weights = b"".join(tensor.numpy().tobytes() for tensor in whole)
evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
note("ended", weights=hashlib.sha256(weights).hexdigest(), evaluated=evaluated)
trainer = None  # With gloo, DDP must not outlive its process group.
gc.collect()
if not args.unchanged:
    again_unchanged()
elif dist.is_initialized():
    dist.destroy_process_group()
