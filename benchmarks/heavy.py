"""A script with 500 MB of parameters and AdamW state on each rank. It never ends."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from step import note

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["checkpoints", "state", "recoverable"])
parser.add_argument("--sharded", action="store_true", help="no two ranks have the same tensor")
parser.add_argument("--save-every", type=int, help="without it, nothing is saved")
parser.add_argument("--every-step", action="store_true", help="take a snapshot at every step")
parser.add_argument("--bare-copies", action="store_true", help="time one after each snapshot")
passes = parser.add_mutually_exclusive_group()
passes.add_argument("--wait", type=float, help="the seconds of the forward and backward passes")
passes.add_argument("--compute", type=int, help="those passes are this many matrix products")
args = parser.parse_args()
# With neither of those two, the passes wait for what the optimizer leaves of this time. The speed
# of the optimizer varies with the machine's other tenants, by more than a fault costs.
STEP_SECONDS = 0.15


class SnapshotCounter:
    """Only a snapshot asks for the state."""

    snapshots = 0

    def state_dict(self):
        self.snapshots += 1
        return {}

    def load_state_dict(self, state):
        pass


def build():
    values = (part + 100.0 * args.sharded * dist.get_rank() for part in range(20))
    net = torch.nn.ParameterList(torch.full((2_083_334,), value) for value in values)
    return net, torch.optim.AdamW(net.parameters(), fused=True)


def forward_and_backward(last_update):
    reduction = dist.all_reduce(torch.ones(1), async_op=True)  # DDP's overlaps the passes too.
    if args.compute:
        matrix = torch.ones(512, 512)
        for _ in range(args.compute):
            matrix @ matrix
    else:  # as a host waits while its GPU works
        time.sleep(args.wait or max(0, STEP_SECONDS - last_update))
    reduction.wait()


def train(net, optimizer, first, commit, counter):
    gradient = torch.full_like(net[0], 1e-3 * (1 + args.sharded * dist.get_rank()))
    for parameter in net:
        parameter.grad = gradient
    moments = {}
    # An optimizer's own hooks run after the global ones, in which it waits for a snapshot.
    optimizer.register_step_pre_hook(lambda *_: moments.update(hooked=time.monotonic()))
    note("began", rank=dist.get_rank())
    update, places = STEP_SECONDS / 3, []
    for step in range(first + 1, 10**9):
        began, snapshots = time.monotonic(), counter.snapshots
        forward_and_backward(update)
        ready = time.monotonic()
        optimizer.step()
        update = (updated := time.monotonic()) - moments["hooked"]
        commit(step)
        ended = time.monotonic()
        facts = {"seconds": ended - began, "commit": ended - updated}
        facts |= {"hooks": moments["hooked"] - ready, "snapshot": counter.snapshots > snapshots}
        if args.bare_copies and facts["snapshot"]:
            tensors = [*net, *(t for state in optimizer.state.values() for t in state.values())]
            places = places or [tensor.detach().clone() for tensor in tensors]
            facts["bare"] = timed_copy(places, tensors)
        if dist.get_rank() == 1:
            note("step", step=step, first=first, **facts)


@torch.no_grad()
def timed_copy(places, tensors):
    time.sleep(1)  # until the snapshot's work in the background is over
    dist.barrier()
    began = time.monotonic()
    torch._foreach_copy_(places, tensors)
    return time.monotonic() - began


def with_checkpoints():
    """As scripts do today: rank 0 saves what all ranks have, and they map its file to resume."""
    dist.init_process_group("gloo")
    objects, first = build(), 0
    if os.path.exists("latest.pt"):
        first, states = torch.load("latest.pt", mmap=True)
        for obj in objects:
            obj.load_state_dict(states.pop(0))

    def save(step):
        if args.save_every and step % args.save_every == 0 and dist.get_rank() == 0:
            torch.save([step, [obj.state_dict() for obj in objects]], "partial.pt")
            os.replace("partial.pt", "latest.pt")

    train(*objects, first, save, SnapshotCounter())


def with_state(state):
    dist.init_process_group("gloo")
    (net, optimizer), counter = build(), SnapshotCounter()
    first = state.restore(net=net, optimizer=optimizer, counter=counter)
    train(net, optimizer, first, state.commit, counter)


if args.kind == "checkpoints":
    with_checkpoints()
else:
    import elastic_agent

    options = {"checkpoint_dir": "ckpt", "save_every": args.save_every} if args.save_every else {}
    options |= {"overhead": None} if args.every_step else {}
    if args.kind == "state":
        with_state(elastic_agent.State(**options))
    else:
        elastic_agent.recoverable(**options)(with_state)()
