"""The training of `train.py` with `@recoverable`: if one rank fails, the rest keep their processes.

See docs/how-to/recoverable.md.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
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
    net = build_model().to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=2e-3)
    torch.manual_seed(dist.get_rank())  # Seed before `restore`, which restores the generators.
    first_step = state.restore(net=net, optimizer=optimizer)
    # Wrap after `restore`: DDP broadcasts rank 0's weights, and rank 0 may be a new process.
    model = DistributedDataParallel(net, find_unused_parameters=True)

    for step in range(first_step, args.steps):
        inputs, targets = random_batch(text, device)
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state.commit(step + 1)
        if dist.get_rank() == 0 and (step + 1) % 20 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    weights = fingerprint(net)
    if dist.get_rank() == 0:
        print(f"final weights: {weights}", flush=True)


train()
dist.destroy_process_group()
