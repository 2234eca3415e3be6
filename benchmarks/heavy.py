"""A script with 500 MB of state on each rank, and steps of 0.1 s. It never ends."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from step import note

STEP_SECONDS = 0.1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["checkpoints", "state", "recoverable"])
parser.add_argument("--sharded", action="store_true", help="no two ranks have the same tensor")
parser.add_argument("--save-every", type=int, help="without it, nothing is saved")
parser.add_argument("--bare-copies", action="store_true", help="time one after each snapshot")
args = parser.parse_args()


def build():
    net = torch.nn.Module()
    for part in range(20):
        value = part + 100 * args.sharded * dist.get_rank()
        net.register_buffer(f"part{part}", torch.full((6_250_000,), float(value)))
    return net


def train(net, first, commit):
    spare_copy = [tensor.clone() for tensor in net.buffers()] if args.bare_copies else []
    note("began", rank=dist.get_rank())
    for step in range(first + 1, 10**9):
        began = time.monotonic()
        time.sleep(STEP_SECONDS)  # as a host does while its GPU works
        dist.all_reduce(torch.ones(1))
        for tensor in net.buffers():
            tensor[0] += 1  # so that no tensor is as it was in the last snapshot
        computed = time.monotonic()
        commit(step)
        ended = time.monotonic()
        times = {"seconds": ended - began, "commit": ended - computed}
        if spare_copy and times["commit"] > 0.01:
            time.sleep(1.5)  # A snapshot's copy has no transfer beside it, so this has none.
            dist.barrier()
            times["bare"] = timed_copy(net, spare_copy)
        if dist.get_rank() == 1:
            note("step", step=step, first=first, **times)


def timed_copy(net, places):
    began = time.monotonic()
    for place, tensor in zip(places, net.buffers(), strict=True):
        place.copy_(tensor)
    return time.monotonic() - began


def with_checkpoints():
    """As scripts do today: rank 0 saves what all ranks have, and they map its file to resume."""
    dist.init_process_group("gloo")
    net, first = build(), 0
    if os.path.exists("latest.pt"):
        saved = torch.load("latest.pt", mmap=True)
        net.load_state_dict(saved["net"])
        first = saved["step"]
        del saved

    def save(step):
        if args.save_every and step % args.save_every == 0 and dist.get_rank() == 0:
            torch.save({"net": net.state_dict(), "step": step}, "partial.pt")
            os.replace("partial.pt", "latest.pt")

    train(net, first, save)


def with_state(state):
    dist.init_process_group("gloo")
    net = build()
    train(net, state.restore(net=net), state.commit)


if args.kind == "checkpoints":
    with_checkpoints()
else:
    import elastic_agent

    saving = {"checkpoint_dir": "ckpt", "save_every": args.save_every} if args.save_every else {}
    if args.kind == "state":
        with_state(elastic_agent.State(**saving))
    else:
        elastic_agent.recoverable(**saving)(with_state)()
