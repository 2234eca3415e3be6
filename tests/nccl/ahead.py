"""A script that needs no kernel, so that its CPU runs ahead of its GPU as a real one's does.

Each step triples its one weight, by a sum over three ranks. Its first argument has a fault for each
round but the last, as JSON: what rank 1 does at step 5, and the ranks that read each result.
"""

import argparse
import ctypes
import io
import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import elastic_agent

parser = argparse.ArgumentParser()
parser.add_argument("faults", type=json.loads)
parser.add_argument("--recoverable", action="store_true")
parser.add_argument("--state", action="store_true", help="with a snapshot at every step")
parser.add_argument("--timeout", type=float, default=600, help="of the group, from the first step")
parser.add_argument("--one-connection", action="store_true", help="as Megatron asks for")
parser.add_argument("--save", action="store_true", help="read each result with `torch.save`")
args = parser.parse_args()
if args.one_connection:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
RANK, STEPS, FAULT_AT = int(os.environ["RANK"]), 12, 5


def note(what, **details):
    with open("journal", "a") as journal:
        journal.write(
            json.dumps({"what": what, "rank": RANK, "pid": os.getpid(), **details}) + "\n"
        )


class SlowInOtherThreads:
    """torch's watchdog imports this at its first error. A busy node has taken 30 s over that."""

    def find_spec(self, name, *_):
        if name == "torch._inductor" and threading.current_thread() is not threading.main_thread():
            time.sleep(30)


def fail(fault):
    torch.cuda.synchronize()
    if fault in ("cut", "drop"):
        Path(os.environ["STANDIN_DIR"], fault).touch()
    elif fault == "stall":
        if "STANDIN_DIR" in os.environ:
            Path(os.environ["STANDIN_DIR"], "stall-1").touch()
        torch.cuda._sleep(10**15)
    elif fault in ("sleep", "graph"):
        time.sleep(999)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)


def sum_unrecorded(tensor):
    """As in the replay of a CUDA graph, NCCL runs a collective that torch does not see."""
    communicator = dist.group.WORLD._get_backend(tensor.device)._comm_ptr()
    pointers = (tensor.data_ptr(), communicator, torch.cuda.current_stream().cuda_stream)
    data, communicator, stream = map(ctypes.c_void_p, pointers)
    count, int64, add = ctypes.c_size_t(1), 4, 0
    assert not ctypes.CDLL(None).ncclAllReduce(data, data, count, int64, add, communicator, stream)


def train(state=None):
    round_ = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    fault, readers = [*args.faults, (None, [])][round_]
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    if torch.cuda.device_count() < 3:
        os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl")
    net = torch.nn.Module()
    net.register_buffer("weight", torch.ones(1, dtype=torch.int64).cuda())
    first = state.restore(net=net) if state else 0
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=args.timeout))
    note("entered", round=round_ + 1, step=first, timing=os.environ.get("TORCH_NCCL_ENABLE_TIMING"))
    scratch = net.weight.clone()
    for step in range(first, STEPS):
        if (RANK, step) == (1, max(first, FAULT_AT)):
            fail(fault)
        if fault == "graph":
            sum_unrecorded(scratch)
        if round_ % 2:  # on the backend's own stream, as DDP's are
            dist.all_reduce(net.weight, async_op=True).wait()
        else:
            dist.all_reduce(net.weight)
        if RANK in readers and args.save:
            torch.save(net.weight, io.BytesIO())
        elif RANK in readers:
            net.weight.item()
        if state:
            state.commit(step + 1)
    note("ended", round=round_ + 1, is_right=net.weight.item() == 3**STEPS)


if args.recoverable:
    sys.meta_path.insert(0, SlowInOtherThreads())
    elastic_agent.recoverable(train)()
else:
    train(elastic_agent.State(overhead=None) if args.state else None)
dist.destroy_process_group()
