"""torchtitan's own `main` with a tiny Llama, on CPUs. This is also its config module."""

# ruff: noqa: E402 (torchtitan's modules read the device when they are imported)
import argparse
import hashlib
import json
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import torch
from journal import RANK, note
from spoiling import Spoiler
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    **dict.fromkeys(["set_device", "synchronize", "empty_cache"], lambda *_: None),
    reset_peak_memory_stats=lambda *_: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda *_: "CPU",
    get_device_properties=lambda *_: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda *_: defaultdict(int),
)

import torchtitan.train
from torchtitan.distributed import utils as distributed_utils
from torchtitan.models import llama3
from torchtitan.models.common import attention, decoder
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.trainer import Trainer

import elastic_agent.torchtitan

distributed_utils.set_pg_timeouts = lambda **_: None
# Flex attention has no backward pass on a CPU.
llama3.get_attention_config = lambda _: attention.ScaledDotProductAttention.Config()
decoder.Decoder.get_attention_masks = lambda *_, **__: None


def tiny():
    folder = Path(f"assets-{RANK}")
    (folder / "text").mkdir(parents=True, exist_ok=True)
    words = {f"w{number}": number for number in range(60)} | {"<s>": 60, "</s>": 61}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    lines = (" ".join(f"w{n * k % 59}" for k in range(5 + n % 7)) for n in range(200))
    text = "".join(json.dumps({"text": line}) + "\n" for line in lines)
    (folder / "text" / "train.jsonl").write_text(text)

    build_layers = llama3._build_llama3_layers
    llama3._build_llama3_layers = lambda **sizes: build_layers(**sizes | {"n_layers": 2})
    config = llama3_debugmodel()
    llama3._build_llama3_layers = build_layers
    config.hf_assets_path, config.dataloader.dataset_path = str(folder), str(folder / "text")
    config.training.seq_len, config.training.local_batch_size = 16, 2
    config.training.disable_cuda_graphs, config.training.mixed_precision_param = True, "float32"
    config.activation_checkpoint, config.debug.seed = None, 0
    config.parallelism.spmd_backend = "partial_dtensor"  # The default needs a newer torch.
    config.checkpoint.enable, config.checkpoint.last_save_model_only = True, True
    return config


def train_step(trainer, *args, train_step=Trainer.train_step, **kwargs):
    for module in trainer.model_parts[0].modules():
        if hasattr(module, "set_force_sum_reduction_for_comms"):  # gloo has no PREMUL_SUM.
            module.set_force_sum_reduction_for_comms(True)
    note("step", step=trainer.step)
    embeddings = trainer.model_parts[0].tok_embeddings
    with embeddings.register_forward_hook(lambda *call: spoiler.spoil(trainer.step, call[-1])):
        if trainer.step in spoiler.omitted:
            trainer.optimizers.step = lambda: delattr(trainer.optimizers, "step")
        train_step(trainer, *args, **kwargs)
    time.sleep(0.05)
    if (trainer.step, RANK, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (ours.fatal_step, 1, "0"):
        time.sleep(1)  # The step's fingerprint is sent by another thread.
        os.kill(os.getpid(), signal.SIGKILL)


def close(trainer, close=Trainer.close):
    shards = (p.to_local().detach() for part in trainer.model_parts for p in part.parameters())
    weights = b"".join(shard.numpy().tobytes() for shard in shards)
    note("ended", weights=hashlib.sha256(weights).hexdigest(), step=trainer.step)
    close(trainer)


if __name__ == "__main__":
    Trainer.train_step, Trainer.close = train_step, close
    os.environ["HF_DATASETS_CACHE"] = f"cache-{RANK}"
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--unchanged", action="store_true")
    parser.add_argument("--fatal-step", type=int, help="Rank 1 is killed in it, in round 1.")
    ours, sys.argv[1:] = parser.parse_known_args()
    spoiler = Spoiler("outputs", is_undisturbed=ours.unchanged)
    sys.argv += ["--module", "__main__", "--config", "tiny"]
    (torchtitan.train if ours.unchanged else elastic_agent.torchtitan).main()
