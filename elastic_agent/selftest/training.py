"""The selftest's script: two ranks of DDP, which report their weights after every step.

The script runs until a file named `stop` appears, or for `--steps`. SIGUSR1 makes a rank hang.
"""

import argparse
import gc
import json
import os
import platform
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn

import elastic_agent

WIDTH = 64
SAVE_EVERY = 5
CHECKPOINT = Path("checkpoint.pt")


class Checkpoints:
    """A plain script's stand-in for `state`: rank 0 saves a file, and all ranks resume from it."""

    def restore(self, **objects: Any) -> int:
        self._objects = objects
        if not CHECKPOINT.exists():
            return 0
        step, states = torch.load(CHECKPOINT, map_location="cpu")
        for name, obj in objects.items():
            obj.load_state_dict(states[name])
        return int(step)

    def commit(self, step: int) -> None:
        if dist.get_rank() == 0 and step % SAVE_EVERY == 0:
            states = {name: obj.state_dict() for name, obj in self._objects.items()}
            torch.save([step, states], pending := CHECKPOINT.with_suffix(".tmp"))
            pending.replace(CHECKPOINT)


def report(kind: str, **facts: object) -> None:
    """Print a report in one write, so that the ranks' lines do not mix."""
    os.write(1, f"selftest {kind} {json.dumps(facts)}\n".encode())


def join_process_group() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if gpus == 1:  # NCCL lets ranks share a GPU only if they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
    dist.init_process_group("nccl", device_id=device)
    return device


def describe(device: torch.device) -> None:
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    if device.type == "cpu":
        report("setup", software=software, backend="gloo on the CPU, as torch finds no GPU")
        return
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    software += f", CUDA {torch.version.cuda}, NCCL {nccl}"
    gpus = "two GPUs" if torch.cuda.device_count() > 1 else "one shared GPU, over sockets"
    name = torch.cuda.get_device_name(device)
    report("setup", software=software, backend=f"NCCL on {gpus} ({name})")


def train(state: Any, args: argparse.Namespace, must_hang: threading.Event) -> None:
    device, rank = join_process_group(), dist.get_rank()
    describe(device)
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH)]
    net = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
    step = state.restore(net=net, optimizer=optimizer)
    model = nn.parallel.DistributedDataParallel(net)

    while step != args.steps and not is_told_to_stop(device):
        while must_hang.is_set():
            time.sleep(1)
        torch.manual_seed(2 * step + rank)
        batch = torch.randn(32, WIDTH).to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch.flip(1)).backward()
        optimizer.step()
        state.commit(step := step + 1)
        weights = nn.utils.parameters_to_vector(net.parameters()).tolist()
        report(
            "step",
            number=step,
            round=int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1,
            rank=rank,
            pid=os.getpid(),
            weights=xxhash.xxh3_128_hexdigest(repr(weights).encode()),
        )
        time.sleep(args.pause)


def is_told_to_stop(device: torch.device) -> bool:
    """Whether any rank sees the file `stop`. Every rank gets the same answer."""
    votes = torch.tensor([float(os.path.exists("stop"))]).to(device)
    dist.all_reduce(votes)
    return bool(votes.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", choices=["plain", "recoverable"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds to idle after each step")
    args = parser.parse_args()
    must_hang = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: must_hang.set())
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    if args.script == "plain":
        train(Checkpoints(), args, must_hang)
    else:
        elastic_agent.recoverable(train)(args, must_hang)
    gc.collect()  # On gloo, DDP can deadlock if it outlives its process group.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
