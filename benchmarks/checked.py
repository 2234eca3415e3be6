"""Makes steps of 0.1 s with a `State`, and notes the time inside the resume check's hooks."""

import json
import sys
import time

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import elastic_agent
from elastic_agent.runtime.state.resume_check.module_calls import ModuleCalls

WARM_UP, STEPS = 70, 300  # The first 64 snapshots are observed whatever that costs.
megabytes, overhead = int(sys.argv[1]), json.loads(sys.argv[2])
seconds, calls = 0.0, 0


def timed(hook, counts=False):
    def run(*arguments):
        global seconds, calls
        began = time.perf_counter()
        hook(*arguments)
        seconds, calls = seconds + time.perf_counter() - began, calls + counts

    return run


ModuleCalls._before_call = timed(ModuleCalls._before_call)
ModuleCalls._after_call = timed(ModuleCalls._after_call, counts=True)
device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256)).to(device)
net.register_buffer("ballast", torch.zeros(megabytes << 18, device=device))
optimizer = torch.optim.AdamW(net.parameters())
with elastic_agent.State(overhead=overhead) as state:
    state.restore(net=net, optimizer=optimizer)
    for key, hook in list(_global_optimizer_pre_hooks.items()):
        _global_optimizer_pre_hooks[key] = timed(hook)
    for step in range(-WARM_UP, STEPS):
        if step == 0:
            seconds, calls, began = 0.0, 0, time.perf_counter()
        tokens = torch.randint(256, (8, 128), device=device)
        net(tokens).square().mean().backward()
        time.sleep(0.1)  # as a host waits for its GPU
        optimizer.step()
        state.commit(WARM_UP + step + 1)
    facts = {"what": "timed", "share": seconds / (time.perf_counter() - began)}
with open("journal", "a") as journal:
    journal.write(json.dumps(facts | {"observed": calls / STEPS, "each": seconds / STEPS}) + "\n")
