"""A script with 500 MB of state and steps of 0.1 s: `recoverable`, or checkpoints of its own."""

import os
import sys
import time

import torch
import torch.distributed as dist
from step import note

STEP_SECONDS = 0.1


class Ballast:
    def __init__(self, is_sharded):
        self.parts = [
            torch.full((6_250_000,), float(is_sharded * dist.get_rank())) for _ in range(20)
        ]

    def state_dict(self):
        return {"parts": self.parts}

    def load_state_dict(self, state):
        self.parts = state["parts"]


def train(first, after_step):
    for step in range(first, 10**9):
        began = time.monotonic()
        time.sleep(STEP_SECONDS)  # as a host does while its GPU works
        dist.all_reduce(torch.ones(1))
        after_step(step + 1)
        if dist.get_rank() == 1:
            note("step", step=step + 1, first=first, seconds=time.monotonic() - began)


def with_checkpoints():
    dist.init_process_group("gloo")
    ballast, first = Ballast(False), 0
    if os.path.exists("latest.pt"):
        ballast.load_state_dict(saved := torch.load("latest.pt"))
        first = saved["step"]

    def save(step):
        if step % 100 == 0 and dist.get_rank() == 0:
            torch.save(ballast.state_dict() | {"step": step}, "partial.pt")
            os.replace("partial.pt", "latest.pt")

    train(first, save)


def in_memory(state):
    dist.init_process_group("gloo")
    train(state.restore(ballast=Ballast("sharded" in sys.argv)), state.commit)


if "checkpoints" in sys.argv:
    with_checkpoints()
else:
    import elastic_agent

    elastic_agent.recoverable(in_memory)()
