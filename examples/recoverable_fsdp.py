"""`recoverable_ddp.py` with FSDP2. Each rank's shards have a copy in another seat's memory."""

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
text = load_text()  # What is made out here is kept, and must not refer to a process group.


@elastic_agent.recoverable(checkpoint_dir=args.checkpoint_dir, save_every=100)
def train(state) -> None:
    device = join_process_group()
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))  # anew, in every round
    model = fully_shard(build_model().to(device), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(dist.get_rank())  # Each rank's generators are restored with its state.
    first_step = state.restore(model=model, optimizer=optimizer)  # after sharding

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
