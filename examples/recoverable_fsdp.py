"""The training of `recoverable_ddp.py` with FSDP2 in place of DDP.

No two ranks hold the same shards, so each snapshot is replicated to another node's memory.
See docs/how-to/recoverable.md.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train import build_model, fingerprint, join_process_group, load_text, random_batch

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint-dir", help="without one, the state is only in the agents' memory")
args = parser.parse_args()
text = load_text()  # Objects out here survive a fault, and must not refer to a process group.


@elastic_agent.recoverable(checkpoint_dir=args.checkpoint_dir, save_every=100)
def train(state) -> None:
    device = join_process_group()
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))  # A fault aborts the old mesh.
    model = fully_shard(build_model().to(device), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(dist.get_rank())  # Seed before `restore`, which restores the generators.
    first_step = state.restore(model=model, optimizer=optimizer)  # Restore after sharding.

    for step in range(first_step, args.steps):
        inputs, targets = random_batch(text, device)
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state.commit(step + 1)
        if dist.get_rank() == 0 and (step + 1) % 20 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    model.unshard()
    weights = fingerprint(model)
    if dist.get_rank() == 0:
        print(f"final weights: {weights}", flush=True)


train()
dist.destroy_process_group()
