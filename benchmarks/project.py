"""The main script of a project with many modules, which `updates` copies and edits."""

import json
import os
import time

import layers
import torch
import torch.distributed as dist

import elastic_agent

EDITION = 0

dist.init_process_group("gloo")
net = layers.build()
optimizer = torch.optim.AdamW(net.parameters())
state = elastic_agent.State("ckpt", save_every=10**6)
first = state.restore(net=net, optimizer=optimizer)
model = torch.nn.parallel.DistributedDataParallel(net)
for step in range(first, 10**9):
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == first:
        entry = {"what": "stepped", "pid": os.getpid(), "time": time.monotonic()}
        with open("journal", "a") as journal:
            journal.write(json.dumps(entry | {"edition": EDITION}) + "\n")
    state.commit(step + 1)
    time.sleep(0.05)
