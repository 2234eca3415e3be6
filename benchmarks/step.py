"""A small DDP model that notes the time of every step. With --bare it is its own launcher."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist


def note(what, **details):
    entry = {"what": what, "pid": os.getpid(), "time": time.monotonic(), **details}
    with open("journal", "a") as journal:
        journal.write(json.dumps(entry | {"node": os.environ.get("PET_NODE_NAME")}) + "\n")


def train(steps, **where):
    dist.init_process_group("gloo", **where)
    net = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    optimizer = torch.optim.AdamW(net.parameters())
    model = torch.nn.parallel.DistributedDataParallel(net)
    for step in range(steps):
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        if step == 0:
            note("stepped")
        time.sleep(0.02)


def bare():
    """The floor: fork two workers that have done their imports, and have them take a step."""
    import torch._dynamo  # noqa: F401

    for run in range(int(sys.argv[2])):
        note("began")
        children = []
        for rank in range(2):
            if (pid := os.fork()) == 0:
                train(1, store=dist.FileStore(f"store-{run}", 2), rank=rank, world_size=2)
                os._exit(0)
            children.append(pid)
        for pid in children:
            os.waitpid(pid, 0)


if __name__ == "__main__":
    bare() if "--bare" in sys.argv else train(10**9)
