"""A script with a `State` that starts quickly. It counts its steps, until the file `finish` exists.

It takes orders and keeps the journal, and fails if it restores a wrong count.
"""

import argparse
import os
import signal  # noqa: F401 (for orders)
import time

import torch
import torch.distributed as dist
from journal import RANK, at, is_finished, note

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint-dir")
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--overhead", type=float, default=0.02)
parser.add_argument("--ending", choices=["exit", "close", "return"], default="exit")
args = parser.parse_args()


class Observer:
    def state_dict(self):
        note("snapshot", step=progress["steps"])
        return {}

    def load_state_dict(self, state):
        pass


def train(state):
    global progress
    dist.init_process_group("gloo")
    progress = {"steps": 0, "same": torch.zeros(1000), "own": torch.full((1000,), RANK + 0.5)}
    at("start")
    step = first = state.restore(progress=progress, observer=Observer())
    counts = [progress["steps"], progress["same"], progress["own"] - RANK - 0.5]
    assert all(torch.as_tensor(count == step).all() for count in counts), "the state is wrong"
    note("entered", step=step)
    while not is_finished():
        at(f"step{step}")
        time.sleep(0.02)
        for name in progress:
            progress[name] += 1
        state.commit(step := step + 1)
        note("committed", step=step, since=step - first)
        at("pause")
    at("end")


folder = os.environ.get("MOUNTED_AT", args.checkpoint_dir)
settings = {"checkpoint_dir": folder, "save_every": args.save_every, "overhead": args.overhead}
if args.ending == "return":
    elastic_agent.recoverable(**settings)(train)()
else:
    train(state := elastic_agent.State(**settings))
    if args.ending == "close":
        state.close()
dist.destroy_process_group()
