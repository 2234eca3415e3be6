"""Train a small character-level language model on the text of Python's own reference manual.

This is an ordinary DDP script that does not import torchrun-resilient. It does what any script must
do to survive a restart: it saves checkpoints atomically, and resumes from the newest one.
See docs/how-to/unchanged-script.md.

Its final weights are bit-identical with and without restarts, for two reasons: each step seeds its
own random numbers, and DDP sums the gradients in the same order at every step.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 12
BATCH = 64
ALPHABET = 128


def main() -> None:
    args = parse_args()
    device = join_process_group()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    text = load_text()

    torch.manual_seed(0)
    net = build_model().to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=2e-3)
    checkpoint = args.checkpoint_dir / "latest.pt"
    first_step = resume(checkpoint, net, optimizer)
    # Without this flag, DDP regroups its gradients after the first step of each process. The first
    # step after a restart would then round differently than in an undisturbed run.
    model = DistributedDataParallel(net, find_unused_parameters=True)

    for step in range(first_step, args.steps):
        torch.manual_seed(step * world_size + rank)  # for the batch, and for dropout
        inputs, targets = random_batch(text, device)
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        done = step + 1
        if rank == 0 and (done % args.save_every == 0 or done == args.steps):
            save(checkpoint, net, optimizer, done)
            print(f"step {done}: loss {loss.item():.3f}, saved", flush=True)
        time.sleep(args.pause)

    if rank == 0:
        print(f"final weights: {fingerprint(net)}", flush=True)
    del model  # On gloo, DDP can deadlock if it outlives its process group.
    dist.barrier()
    dist.destroy_process_group()


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--pause", type=float, default=0, help="seconds to idle after each step")
    parser.add_argument(
        "--checkpoint-dir", type=Path, default="checkpoints", help="one that every node can reach"
    )
    return parser.parse_args()


def join_process_group() -> torch.device:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    if "RANK" not in os.environ:  # plain `python`
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    let_ranks_share_gpus()
    dist.init_process_group("nccl", device_id=device)
    return device


def let_ranks_share_gpus() -> None:
    """Allow a trial with more ranks than GPUs, or with several agents on one machine.

    NCCL refuses two ranks on one GPU unless they seem to be on different hosts, so give each rank
    its own host id. The ranks then communicate through sockets, which is slow. A job with a GPU for
    each rank is not affected.
    """
    env = os.environ
    is_one_machine = env["MASTER_ADDR"] in ("127.0.0.1", "::1", "localhost") or env.get(
        "SHARE_GPUS"
    )
    has_too_few = int(env["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    if has_too_few or (is_one_machine and int(env["GROUP_WORLD_SIZE"]) > 1):
        env["NCCL_HOSTID"] = f"rank-{env['RANK']}"
        if is_one_machine:
            env.setdefault("NCCL_SOCKET_IFNAME", "lo")


def load_text() -> torch.Tensor:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return torch.tensor(list(text.encode("ascii", errors="replace")))


def random_batch(text: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw pieces of the text with torch's global generator, and the character after each."""
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
    windows = text[starts + torch.arange(CONTEXT + 1)].to(device)
    return windows[:, :-1], windows[:, -1]


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(ALPHABET, 16),
        nn.Flatten(),
        nn.Linear(CONTEXT * 16, 192),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(192, ALPHABET),
    )


def resume(path: Path, net: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Return the step to run next. Only rank 0 reads, so all ranks get the same checkpoint."""
    is_first = dist.get_rank() == 0
    shared = [torch.load(path, map_location="cpu") if is_first and path.exists() else None]
    dist.broadcast_object_list(shared)
    if state := shared[0]:
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
    if is_first:
        where = f"resuming at step {state['step']}" if state else f"no {path}: starting at step 0"
        print(f"{dist.get_world_size()} ranks on {dist.get_backend()}, {where}", flush=True)
    return int(state["step"]) if state else 0


def save(path: Path, net: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    """Save atomically: a kill at any moment leaves either the previous checkpoint or this one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name has the restart count, so that a lost node's old worker cannot write into this file.
    partial = path.with_suffix(f".{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.partial")
    with partial.open("wb") as file:
        torch.save(
            {"step": step, "net": net.state_dict(), "optimizer": optimizer.state_dict()}, file
        )
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def fingerprint(net: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(net.parameters()).detach().cpu()
    return hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()


if __name__ == "__main__":
    main()
