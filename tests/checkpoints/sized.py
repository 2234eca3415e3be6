"""Trains up to a step on any number of ranks, and writes its whole state before and after that."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import elastic_agent

kind, name, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
torch.manual_seed(dist.get_world_size())
net = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))  # No split is even.
if kind == "fsdp":
    fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(net.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
data = torch.Generator().manual_seed(dist.get_rank())
progress = {"epoch": 0, "position": 0}
state = elastic_agent.State("ckpt", reset=sys.argv[4:])
first = state.restore(net=net, optimizer=optimizer, schedule=schedule, data=data, progress=progress)


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def write(when):
    everything = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
    everything = whole(everything | {"schedule": schedule.state_dict(), "progress": progress})
    if dist.get_rank() == 0:
        torch.save(everything, f"{name}-{when}.pt")


write("before")
model = net if kind == "fsdp" else nn.parallel.DistributedDataParallel(net)
for step in range(first, steps):
    model(torch.randn(5, 4, generator=data)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    progress.update(epoch=step, position=1 + dist.get_rank())
    state.commit(step + 1)
write("after")
del model
dist.barrier()
dist.destroy_process_group()
