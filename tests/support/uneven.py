"""An endless job in which some ranks take longer over each step. Steps vary by up to 10%."""

import argparse
import os
import random
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("how", choices=["sleeps", "computes", "nccl"])
parser.add_argument("slow", help="a node's name, or a rank")
parser.add_argument("factor", type=float)
args = parser.parse_args()
RANK, STEP = int(os.environ["RANK"]), 0.1
is_slow = args.slow in (str(RANK), os.environ.get("PET_NODE_NAME"))


def durations():
    while True:
        yield STEP * (args.factor if is_slow else 1) * random.uniform(0.9, 1.1)


def on_the_cpu():
    dist.init_process_group("gloo")
    net = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.1)
    batch = torch.ones(128, 128)
    for seconds in durations():
        until = time.thread_time() + seconds
        while args.how == "computes" and time.thread_time() < until:
            batch @ batch
        time.sleep(seconds if args.how == "sleeps" else 0)
        model(batch).sum().backward()


def on_the_gpu():
    """The CPU runs 20 steps ahead, so that every rank always has collectives enqueued."""
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl")
    values = torch.zeros(1).cuda()
    for step, seconds in enumerate(durations()):
        torch.cuda._sleep(int(2e9 * seconds))
        if RANK == 2:  # The probe learns of the end of each kind in its own way.
            dist.all_reduce(values)
        else:
            dist.all_reduce(values, async_op=True).wait()
        if step % 20 == 0:
            values.item()


on_the_gpu() if args.how == "nccl" else on_the_cpu()
