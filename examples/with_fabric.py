"""A hand-written Lightning Fabric loop that resumes at the right batch after a fault.

A `State` holds the model, optimizer and data loader. See docs/how-to/lightning.md.
"""

import argparse
import os

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from train import BATCH, CONTEXT, build_model, fingerprint, load_text

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint-dir", help="if omitted, the state is kept only in memory")
args = parser.parse_args()

workers = int(os.environ["LOCAL_WORLD_SIZE"])
fabric = Fabric(
    accelerator="gpu" if torch.cuda.device_count() >= workers else "cpu",
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=workers,
    strategy=DDPStrategy(find_unused_parameters=True),  # for bit-identical resumes
)
fabric.launch()
torch.manual_seed(0)
model = build_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
model, optimizer = fabric.setup(model, optimizer)
torch.manual_seed(fabric.global_rank)
data = load_text().unfold(0, CONTEXT + 1, 128)
sampler = DistributedSampler(data, fabric.world_size, fabric.global_rank)
loader = fabric.setup_dataloaders(StatefulDataLoader(data, BATCH, sampler=sampler))

with elastic_agent.State(args.checkpoint_dir, save_every=100) as state:
    step = state.restore(model=model, optimizer=optimizer, loader=loader)
    while step < args.steps:
        for windows in loader:
            fabric.backward(nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1]))
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            state.commit(step)
            if step == args.steps:
                break

fabric.print(f"final weights: {fingerprint(model)}", flush=True)
