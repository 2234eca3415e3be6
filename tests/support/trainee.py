"""A script, recoverable by default, that runs a test's orders at chosen moments.

An order is the file `orders/RANK-MOMENT`, which is run once. It trains up to the step in the file
`last`. Then it trains again, undisturbed and without the decorator, and notes both results.
"""

import argparse
import contextlib
import gc
import hashlib
import importlib
import os
import signal
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import journal
import psutil
import torch
import torch.distributed as dist
from journal import RANK, note
from torch import nn

import elastic_agent
from elastic_agent.runtime.state import schedule as snapshot_schedule

parser = argparse.ArgumentParser()
parser.add_argument("--backend", default="gloo")
parser.add_argument("--plain", action="store_true", help="with files in place of the decorator")
parser.add_argument("--state", action="store_true", help="with a State in place of the decorator")
parser.add_argument("--subgroups", action="store_true", help="pairs of ranks mix their batches")
parser.add_argument("--bind", action="store_true", help="pass device_id=, and never set the device")
parser.add_argument("--sharded", action="store_true")
parser.add_argument("--swallow", action="store_true")
parser.add_argument("--checkpoint-dir")
parser.add_argument("--save-every", type=int, default=10)
args = parser.parse_args()
is_disturbed = True
snapshot_schedule.USUAL_SHARE = 1  # Snapshots take all of `overhead`, so that tests wait less.


def at(moment):
    if is_disturbed:
        journal.at(moment)


class DeathInACopy(torch.overrides.TorchFunctionMode):
    """Entered at the moment "commit", it kills this process when so many tensors are copied."""

    def __init__(self, tensors):
        super().__init__()
        self._left = tensors

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._foreach_copy_:
            function(*(tensors[: self._left] or tensors[:1] for tensors in args))
            self._left -= len(args[0])
        self._left -= function is torch.Tensor.copy_
        if self._left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs or {})


class Loader:
    """Its state is this rank's alone."""

    def __init__(self):
        self.position = 10**6 * RANK

    def batch(self):
        self.position += 1
        return torch.randn(8, 16, generator=torch.Generator().manual_seed(self.position))

    def state_dict(self):
        at("commit")
        note("snapshot")
        return {"position": self.position}

    def load_state_dict(self, state):
        at("restore")
        assert state["position"] // 10**6 == RANK, "this is another rank's state"
        self.position = state["position"]


class Files:
    """What a plain script has in place of `state`. Each rank saves each step by itself."""

    def restore(self, **objects):
        self._objects = objects
        saved = Counter(int(path.stem.split("-")[0]) for path in Path().glob("*-rank*.pt"))
        step = max((step for step in saved if saved[step] == dist.get_world_size()), default=0)
        if step:
            states, on_host, on_device = torch.load(f"{step}-rank{RANK}.pt")
            for name, obj in objects.items():
                obj.load_state_dict(states[name])
            torch.set_rng_state(on_host)
            torch.cuda.set_rng_state(on_device)
        return step

    def commit(self, step):
        states = {name: obj.state_dict() for name, obj in self._objects.items()}
        torch.save([states, torch.get_rng_state(), torch.cuda.get_rng_state()], f"draft-{RANK}")
        os.replace(f"draft-{RANK}", f"{step}-rank{RANK}.pt")


def join():
    device = torch.device("cpu")
    if args.backend == "nccl":
        device = journal.choose_gpu()
        if not args.bind:
            torch.cuda.set_device(device)
            # All nodes have the same GPUs here, and torch 2.16 binds the group to this one.
            os.environ["LOCAL_RANK"] = str(device.index)
    bound = device if args.bind else None
    dist.init_process_group(args.backend, timeout=timedelta(minutes=3), device_id=bound)
    return device


def gpus_with_a_context():
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def set_timeouts(seconds):
    for group in list(dist.distributed_c10d._world.pg_map):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def build(device):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 30), nn.LayerNorm(30), nn.Dropout(0.3), nn.Linear(30, 16)]
    net = nn.Sequential(*layers).to(device)
    if args.sharded:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        fully_shard(net, mesh=mesh)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    optimizer.register_step_post_hook(lambda *_: at("optimizer"))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    torch.manual_seed(RANK)
    return {"net": net, "optimizer": optimizer, "schedule": schedule, "loader": Loader()}


def stepper(device, net, optimizer, schedule, loader):
    model = net
    if not args.sharded:
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    pair = dist.new_subgroups(2)[0] if args.subgroups else None

    def step():
        batch = loader.batch().to(device)
        if pair:
            at("subgroup")
            dist.all_reduce(batch, group=pair)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.flip(1))
        at("collective")  # The others are in the gradients' collective, or about to be.
        loss.backward()
        optimizer.step()
        schedule.step()

    return step


def digest(net):
    tensors = (p.to_local() if args.sharded else p for p in net.parameters())
    return hashlib.sha256(repr([t.tolist() for t in tensors]).encode()).hexdigest()


def last_step():
    return int(Path("last").read_text()) if os.path.exists("last") else 10**9


def train(state):
    device = join()
    objects = build(device)
    done = first = state.restore(**objects)
    step = stepper(device, **objects)
    gc.collect()
    note(
        "entered",
        step=done,
        memory=psutil.Process().memory_info().rss,
        gpu=device.index,
        contexts=gpus_with_a_context() if device.type == "cuda" else [],
        reserved=torch.cuda.memory_reserved(device) if device.type == "cuda" else 0,
    )
    swallowed = [BaseException] if args.swallow and RANK == 0 else []
    while done < last_step():
        with contextlib.suppress(*swallowed):  # Twice, so that no line is left out.
            while done < last_step():
                with contextlib.suppress(*swallowed):
                    at(f"step{done}")
                    step()
                    state.commit(done := done + 1)
                    note("committed", step=done, since=done - first)
                    is_idling = done - first > 15 and not os.path.exists("last")
                    time.sleep(0.25 if is_idling else 0.03)
                    at("pause")
    return digest(objects["net"]), done


if __name__ == "__main__":
    at("start")
    importlib.import_module("torch.distributed.fsdp" if args.sharded else "torch._dynamo")
    gc.freeze()  # Each collection would go through all of torch.
    saving = {"checkpoint_dir": args.checkpoint_dir, "save_every": args.save_every}
    if args.state:
        weights, steps = train(state := elastic_agent.State(**saving))
        state.close()
    else:
        weights, steps = (
            train(Files()) if args.plain else elastic_agent.recoverable(**saving)(train)()
        )
    is_disturbed = False
    dist.destroy_process_group()
    device = join()
    objects = build(device)
    step = stepper(device, **objects)
    for _ in range(steps):
        step()
    note("ended", weights=weights, undisturbed=digest(objects["net"]))
    del step  # DDP must not outlive its group.
    dist.barrier()
    dist.destroy_process_group()
