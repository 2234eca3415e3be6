"""A hand-written loop with Accelerate, whose state and place in the data are in a `State`."""

import argparse

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from torch import nn
from torch.utils.data import DataLoader
from train import BATCH, CONTEXT, build_model, fingerprint, load_text

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint-dir", help="without one, the state is only in the agents' memory")
args = parser.parse_args()

accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),
    # The loader becomes a StatefulDataLoader, whose order follows from the epoch alone.
    dataloader_config=DataLoaderConfiguration(
        use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=0
    ),
    # Only bit-identical weights need this option.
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
model, optimizer = accelerator.free_memory(model, optimizer)  # DDP must not outlive a gloo group.
accelerator.end_training()
