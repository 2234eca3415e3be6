"""Runs `recipe.py` with rank 1 killed once in each round, and then again with no `State`.

It defines the names that docs/how-to/data-loaders.md assumes, and notes each batch in the journal.
"""

import contextlib
import functools
import os
import runpy
import signal
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from journal import RANK, note

import elastic_agent
from elastic_agent.runtime.state.state import Engine

samples, steps, *fatal_steps = map(int, sys.argv[1:])
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def train(run, fatal_step=None):
    torch.manual_seed(RANK)
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(net.parameters())

    def train_step(batch):
        step = int(optimizer.state.get(net.weight, {}).get("step", 0))
        numbers = [int(sample) for sample in batch]
        note(run, step=step, samples=numbers, draw=torch.rand(()).item())
        net(torch.tensor(numbers).float()).sum().backward()
        if step == fatal_step:  # A step this short can end before the last commit is in memory.
            Engine._open.committer._wait_for_snapshot()
        dist.barrier()
        if (RANK, step) == (1, fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        optimizer.zero_grad()

    names = {"net": net, "optimizer": optimizer, "train_step": train_step}
    runpy.run_path("recipe.py", names | {"dataset": range(samples), "steps": steps})


dist.init_process_group("gloo")
elastic_agent.State = functools.partial(elastic_agent.State, overhead=None)
train("killed", fatal_steps[restarts] if restarts < len(fatal_steps) else None)

nothing = SimpleNamespace(restore=lambda **_: 0, commit=lambda _: None)
elastic_agent.State = lambda *_: contextlib.nullcontext(nothing)
train("undisturbed")
dist.destroy_process_group()
