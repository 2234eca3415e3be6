"""Makes steps of 0.1 s with a `State`, and prints the training thread's time in the step checks.

It runs on a GPU if there is one: resilient run --standalone benchmarks/step_checks.py MEGABYTES
"""

import json
import sys
import time
from collections import Counter

import torch
from torch import nn

import elastic_agent
from elastic_agent.runtime.state.resume_check.module_calls import module_calls
from elastic_agent.runtime.state.step_check.checker import StepChecker
from elastic_agent.runtime.state.step_check.signs import Observer

WARM_UP, STEPS, LAYERS = 30, 200, 20
STEP_CYCLES = 200_000_000  # about 0.1 s of a GPU
seconds = Counter()


def timed(name, function):
    def run(*arguments):
        began = time.perf_counter()
        result = function(*arguments)
        seconds[name] += time.perf_counter() - began
        return result

    return run


def time_calls(owner, *names):
    for name in names:
        setattr(owner, name, timed(name, getattr(owner, name)))


time_calls(StepChecker, "end_step", "inspect", "_before_update")
time_calls(Observer, "before_backward", "after_backward")
time_calls(module_calls(), "_peek_at_call")
register_hook = torch.Tensor.register_hook
torch.Tensor.register_hook = lambda tensor, hook: register_hook(tensor, timed("gradient", hook))

device = "cuda" if torch.cuda.is_available() else "cpu"
blocks = (nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(LAYERS))
net = nn.Sequential(nn.Embedding(256, 32), *blocks).to(device)
optimizer = torch.optim.AdamW(net.parameters())
size = int(sys.argv[1]) * 250_000 // LAYERS
ballast = nn.ParameterList(torch.zeros(size, device=device) for _ in range(LAYERS))
with elastic_agent.State() as state:
    state.restore(net=net, optimizer=optimizer, ballast=ballast)
    for step in range(-WARM_UP, STEPS):
        if step == 0:
            seconds.clear()
            began = time.perf_counter()
        optimizer.zero_grad()
        net(torch.randint(256, (8, 128), device=device)).square().mean().backward()
        if device == "cuda":
            torch.cuda._sleep(STEP_CYCLES)  # A check that waited for the GPU would wait for this.
        else:
            time.sleep(0.1)
        optimizer.step()
        state.commit(WARM_UP + step + 1)
        if device == "cuda":
            torch.cuda.synchronize()
    share = seconds.total() / (time.perf_counter() - began)
facts = {"what": "timed", "share": share, "each": seconds.total() / STEPS}
print(facts, {name: round(1e6 * total / STEPS) for name, total in seconds.items()})
with open("journal", "a") as journal:
    journal.write(json.dumps(facts) + "\n")
