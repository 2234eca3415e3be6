"""A small job that keeps its state in a `State`, with the flaws and the journal of `victim.py`.

Each rank has state that no other has, and the weights depend on all of it. Rank 0 keeps the last
step that it has committed in the file `reached/ROUND`. With `--calm` the script trains at full
speed and without a `State`, to give the weights that the job must end with.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "tests" / "support"), str(ROOT / "examples")]

import flaws  # noqa: E402
import puppet  # noqa: E402
import train  # noqa: E402
import wrong_numbers  # noqa: E402

import elastic_agent  # noqa: E402

SAVE_EVERY = 5
WIDTH = 16

parser = argparse.ArgumentParser()
parser.add_argument("--calm", action="store_true")
parser.add_argument("--omit", type=int, nargs="*", default=[], help="steps with no update, if calm")
parser.add_argument("--pause", type=float, default=0.2, help="seconds after each step")
args = parser.parse_args()


class Batches:
    """A random walk of this rank's own."""

    def __init__(self):
        self.position = torch.zeros(8, WIDTH)
        self.snapshots = 0

    def next(self):
        self.position = 0.9 * self.position + torch.randn(8, WIDTH)
        return self.position

    def state_dict(self):
        self.snapshots += 1
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"].clone()


def stepper(net, optimizer, batches):
    # Without this flag DDP lays its buckets out anew after its first step, also after a restart.
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)

    def take_a_step(fault, updates=True):
        batch = wrong_numbers.spoil(batches.next(), "batch", fault)
        optimizer.zero_grad()
        output = model(batch)
        output.register_hook(lambda gradient: wrong_numbers.spoil(gradient, "gradient", fault))
        wrong_numbers.spoil(nn.functional.mse_loss(output, batch.flip(1)), "loss", fault).backward()
        if updates:
            optimizer.step()
        wrong_numbers.flip_a_bit(net, fault)

    return take_a_step


def note_reached(step):
    """The file is never truncated, so that a kill cannot leave it empty."""
    file = os.open(f"reached/{puppet.ROUND}", os.O_WRONLY | os.O_CREAT)
    os.write(file, b"%12d" % step)
    os.close(file)


def train_calmly(objects, steps):
    take_a_step = stepper(**objects)
    for step in range(1, steps + 1):
        take_a_step({}, updates=step not in args.omit)


def train_in_a_storm(objects, steps):
    with elastic_agent.State("checkpoints", save_every=SAVE_EVERY) as state:
        first = state.restore(**objects)
        if puppet.RANK == 0:
            print(f"round {puppet.ROUND} has restored", file=sys.stderr, flush=True)
        take_a_step, batches = stepper(**objects), objects["batches"]
        before, is_noted = batches.snapshots, False
        for step in range(first, steps):
            take_a_step(wrong_numbers.fault_in(step + 1))
            flaws.show()
            state.commit(step + 1)
            if puppet.RANK == 0:
                note_reached(step + 1)
            # A snapshot is taken only once the restored one has its copy. From then on, the job
            # can lose a node without losing the state in memory.
            if batches.snapshots > before and not is_noted:
                puppet.note("training")
                is_noted = True
            time.sleep(args.pause)


def main():
    if not args.calm:
        puppet.arrive()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, WIDTH))
    optimizer = torch.optim.AdamW(net.parameters(), lr=2e-3)
    # The first optimizer imports much of torch. In a process group, that could pass for a hang.
    dist.init_process_group("gloo")
    torch.manual_seed(puppet.RANK)
    objects = {"net": net, "optimizer": optimizer, "batches": Batches()}
    (train_calmly if args.calm else train_in_a_storm)(objects, int(Path("steps").read_text()))
    if puppet.RANK == 0:
        print(f"final weights: {train.fingerprint(net)}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


main()
