"""A hand-written Accelerate loop that resumes at the right batch after a fault.

A `State` holds the model, optimizer, scheduler and data loader. See docs/how-to/accelerate.md.
"""

import argparse

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from torch import nn
from torch.utils.data import DataLoader
from train import BATCH, CONTEXT, build_model, fingerprint, load_text

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint-dir", help="if omitted, the state is kept only in memory")
args = parser.parse_args()

accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    # Let the loader save its position, and make its order depend only on the epoch.
    dataloader_config=DataLoaderConfiguration(
        use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=0
    ),
    # Only bit-identical resumes need this option.
    kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
)
torch.manual_seed(0)
model = build_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
loader = DataLoader(load_text().unfold(0, CONTEXT + 1, 128), BATCH, shuffle=True)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
torch.manual_seed(accelerator.process_index)

with elastic_agent.State(args.checkpoint_dir, save_every=100) as state:
    step = state.restore(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    while step < args.steps:
        loader.set_epoch(step // len(loader))
        for windows in loader:
            accelerator.backward(
                nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])
            )
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            state.commit(step)
            if step == args.steps:
                break

accelerator.print(f"final weights: {fingerprint(model)}", flush=True)
# On gloo, DDP can deadlock if it outlives its process group.
model, optimizer = accelerator.free_memory(model, optimizer)
accelerator.end_training()
