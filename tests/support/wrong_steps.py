"""A script with a `State` whose steps go wrong as the file `faults.json` says.

Each fault has a `kind` and a `step`, and may be limited to a `rank` or a `node`, or happen `once`.
At the end the script trains again without faults, leaving out the `--omit` updates, and notes both
results. With the file `hold`, it idles at each step from the one in that file.
"""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from journal import RANK, choose_gpu, note
from torch import nn

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--backend", default="gloo")
parser.add_argument("--sharded", action="store_true")
parser.add_argument("--hybrid", action="store_true", help="with --sharded: replicate as HSDP does")
parser.add_argument("--local-sgd", action="store_true", help="never average the replicas")
parser.add_argument("--megabytes", type=int, default=0, help="of further parameters on each rank")
parser.add_argument("--step-seconds", type=float, default=0)
parser.add_argument("--recoverable", action="store_true")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--omit", type=int, nargs="*", default=[])
parser.add_argument("--checks-every", type=int, help="raise then if the loss is not finite")
parser.add_argument("--options", type=json.loads, default={}, help="for the State")
args = parser.parse_args()
NAN = float("nan")


def faults_in(step):
    kinds = set()
    for number, fault in enumerate(json.loads(Path("faults.json").read_text())):
        here = {"step": step, "rank": RANK, "node": os.environ["PET_NODE_NAME"]}
        if all(fault.get(key, value) == value for key, value in here.items()):
            done = Path(f"fault-{number}")
            if not (fault.get("once") and done.exists()):
                done.touch()
                kinds.add(fault["kind"])
                note("fault", step=step)
    return kinds


def join():
    device = torch.device("cpu")
    if args.backend == "nccl":
        device = choose_gpu()
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)
    dist.init_process_group(args.backend)
    return device


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        layers = [nn.Linear(16, 30), nn.Tanh(), nn.Dropout(0.1), nn.Linear(30, 16)]
        self.device, self.net = device, nn.Sequential(*layers).to(device)
        if args.sharded:
            from torch.distributed.fsdp import fully_shard

            shape = (dist.get_world_size(), 1) if args.hybrid else (dist.get_world_size(),)
            names = ("replicas", "shards")[-len(shape) :]
            mesh = dist.device_mesh.init_device_mesh(device.type, shape, mesh_dim_names=names)
            fully_shard(self.net, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=1e-2)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.notes = {"is_spoilt": False}
        torch.manual_seed(RANK)

    def wrap(self):
        self.model = self.net
        if not args.sharded:
            self.model = nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)
            self.model.require_backward_grad_sync = not args.local_sgd

    def step(self, faults, updates=True):
        batch = torch.randn(8, 16).to(self.device) * (NAN if "batch" in faults else 1)
        if "error" in faults:
            raise IndexError("no such class")
        self.notes["is_spoilt"] |= "notes" in faults
        self.optimizer.zero_grad()
        output = self.model(batch)
        if "gradient" in faults:
            output.register_hook(lambda gradient: gradient * NAN)
        loss = output.square().mean() * (NAN if "loss" in faults else 1)
        loss.backward()
        if updates:
            self.optimizer.step()
        self.schedule.step()
        if "flip" in faults:
            weight = self.net[0].weight.detach()
            (weight.to_local() if args.sharded else weight).view(torch.int32)[3, 5] ^= 1 << 20
        return loss

    def digest(self):
        tensors = (p.to_local() if args.sharded else p for p in self.net.parameters())
        return hashlib.sha256(repr([t.tolist() for t in tensors]).encode()).hexdigest()


def train(state):
    one = Training(join())
    objects = {"net": one.net, "optimizer": one.optimizer, "lr": one.schedule, "notes": one.notes}
    if args.megabytes:
        parts = (torch.full([12_500 * args.megabytes], 100.0 * RANK + n) for n in range(20))
        objects["ballast"] = nn.ParameterList(parts)
    done = state.restore(**objects)
    one.wrap()
    note("entered", step=done)
    for step in range(done + 1, args.steps + 1):
        time.sleep(args.step_seconds)
        loss = one.step(faults_in(step))
        is_checked = args.checks_every and step % args.checks_every == 0
        if is_checked and (one.notes["is_spoilt"] or not loss.isfinite()):
            raise FloatingPointError("the training has diverged")
        state.commit(step)
        note("committed", step=step)
        while Path("hold").exists() and step >= int(Path("hold").read_text()):
            time.sleep(0.02)
    return one.digest()


if __name__ == "__main__":
    if args.recoverable:
        weights = elastic_agent.recoverable(**args.options)(train)()
    else:
        with elastic_agent.State(**args.options) as state:
            weights = train(state)
    dist.destroy_process_group()
    clean = Training(join())
    clean.wrap()
    for step in range(1, args.steps + 1):
        clean.step((), updates=step not in args.omit)
    note("ended", weights=weights, undisturbed=clean.digest())
    del clean  # DDP must not outlive its group.
    dist.barrier()
    dist.destroy_process_group()
