"""The training of `train.py` with a `State`, so that a fault repeats only seconds of work.

See docs/how-to/own-loop.md.
"""

import argparse
import math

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

text = load_text()
device = join_process_group()
torch.manual_seed(0)
net = build_model().to(device)
optimizer = torch.optim.AdamW(net.parameters(), lr=2e-3)
progress = {"best_loss": math.inf}
torch.manual_seed(dist.get_rank())  # Seed before `restore`, which restores the generators.

state = elastic_agent.State(args.checkpoint_dir, save_every=100)
first_step = state.restore(net=net, optimizer=optimizer, progress=progress)
model = DistributedDataParallel(net, find_unused_parameters=True)

for step in range(first_step, args.steps):
    inputs, targets = random_batch(text, device)
    loss = nn.functional.cross_entropy(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and (step + 1) % 20 == 0:
        progress["best_loss"] = min(progress["best_loss"], loss.item())
        print(f"step {step + 1}: loss {loss.item():.3f}, best {progress['best_loss']:.3f}")
    state.commit(step + 1)
state.close()  # Save the last step.

weights = fingerprint(net)
if dist.get_rank() == 0:
    print(f"final weights: {weights}", flush=True)
del model  # With gloo, DDP must not outlive its process group.
dist.destroy_process_group()
