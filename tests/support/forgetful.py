"""A script that trains with a `State`, and has a flaw of the test's choice.

In each round that is listed in --kills, rank 0 is killed once a snapshot of that round is complete,
and the step after it has been made.
"""

import argparse
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from journal import RANK, note
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("--flaw", default="")
parser.add_argument("--other-code", default="False", help="when the model has another activation")
parser.add_argument("--kills", type=int, nargs="*", default=[1])
parser.add_argument("--api", choices=["state", "recoverable", "storage"], default="state")
parser.add_argument("--backend", default="gloo")
args = parser.parse_args()


def count_round():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1


class Snapshots:
    """Notes the steps at which snapshots are taken."""

    def __init__(self):
        self.steps, self.step = [], 0

    def state_dict(self):
        self.steps.append(self.step)
        return {}

    def load_state_dict(self, state):
        pass


def train(state):
    device, round_ = torch.device("cpu"), count_round()
    if args.backend == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", RANK % torch.cuda.device_count()))
        os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(args.backend, device_id=device if device.type == "cuda" else None)
    is_warm = "_resilient_warm.server" in sys.modules
    has_other_code = eval(args.other_code, {"round": round_, "is_warm": is_warm, "rank": RANK})
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16), nn.Tanh() if has_other_code else nn.ReLU(), nn.Dropout(0.1)]
    net = nn.Sequential(*layers, nn.Linear(16, 8)).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    objects = {"net": net, "optimizer": optimizer, "schedule": schedule}
    objects = {name: obj for name, obj in objects.items() if name != args.flaw}
    objects["snapshots"] = snapshots = Snapshots()
    torch.manual_seed(RANK)
    if args.api == "storage":
        state = elastic_agent.SnapshotStorage()
        if step := state.step:
            get_optimizer_state_dict(net, optimizer)  # It gives the optimizer state to load into.
            dcp.load(objects, storage_reader=state)
    else:
        step = state.restore(**objects)
    first, model = step, nn.parallel.DistributedDataParallel(net)
    note("entered", step=step, is_warm=is_warm)
    ahead = torch.randn(4, 8) if args.flaw == "prefetch" else None
    while round_ in args.kills or step < first + 5:
        batch = (torch.randn(4, 8) if ahead is None else ahead).to(device)
        loss = (model(batch) - batch).square().mean()
        ahead = None if ahead is None else torch.randn(4, 8)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        snapshots.step = step = step + 1
        if args.api != "storage":
            state.commit(step)
        elif state.is_due(step):
            dcp.save(objects, storage_writer=state)
        time.sleep(0.02)
        taken = [one for one in snapshots.steps if one > first + 2]
        is_ready = os.path.exists("ready") and taken and step == taken[-1] + 2
        if round_ in args.kills and RANK == 0 and is_ready:
            time.sleep(1)  # The other rank waits in the next step, and the side threads catch up.
            os.kill(os.getpid(), signal.SIGKILL)
    state.close()
    note("ended", step=step)
    del model
    dist.barrier()
    dist.destroy_process_group()


if args.api == "recoverable":
    elastic_agent.recoverable(overhead=0.02)(train)()
else:
    train(elastic_agent.State() if args.api == "state" else None)
