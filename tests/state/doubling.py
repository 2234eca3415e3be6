"""A script that is killed while its snapshot is being copied, in all rounds but the last.

Its steps need no kernel, so on the stand-in for CUDA its CPU runs ahead as on a real GPU. Each sum
over the two ranks doubles a tensor, so a snapshot that is torn in any way changes the result.
"""

import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import elastic_agent
from elastic_agent.runtime.state.copying import on_gpu

BACKEND, KILLS, STEPS = sys.argv[1], 4, 30
RANK, ROUND = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
COPY_SECONDS = 0.05
chance = random.Random(ROUND)


class Doubling(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            dist.all_reduce(weight.data)
            dist.all_reduce(self.state[weight]["moment"])


def is_written_early(step):
    """As by clipping. The first rounds end before these steps."""
    return 14 <= step < 26


def copy_seconds():
    """An early write must come before the copy, also on a busy machine."""
    return 2.0 if is_written_early(committed) else COPY_SECONDS


def slow_begin(*arguments, begin=on_gpu.GpuCopy.begin):
    (side := on_gpu._side_stream(device)).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(int(2e9 * copy_seconds()))
    begin(*arguments)


def slow_write(*arguments, write=os.pwritev):
    time.sleep(copy_seconds())
    return write(*arguments)


os.pwritev, on_gpu.GpuCopy.begin = slow_write, slow_begin
device, committed = torch.device("cpu"), 0
if BACKEND == "nccl":
    torch.cuda.set_device(device := torch.device("cuda", RANK % torch.cuda.device_count()))
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
    if "STANDIN_DIR" in os.environ:
        Path(os.environ["STANDIN_DIR"], f"sleeps-{device.index}").touch()
dist.init_process_group(BACKEND, device_id=device if BACKEND == "nccl" else None)
ones = [torch.ones(20_000, dtype=torch.int64).to(device) for _ in range(6)]
net = torch.nn.ParameterList(torch.nn.Parameter(one, requires_grad=False) for one in ones[:3])
optimizer = Doubling(net.parameters(), {})
optimizer.state.update({w: {"moment": one} for w, one in zip(net, ones[3:], strict=True)})
state = elastic_agent.State(overhead=None)
first = state.restore(net=net, optimizer=optimizer)
for step in range(first, STEPS):
    if is_written_early(step):
        dist.all_reduce(net[1].data)
    optimizer.step()
    state.commit(committed := step + 1)
    if ROUND < KILLS and (RANK, step + 1) == (ROUND % 2, [5, 9, 14, 19][ROUND]):
        after = chance.uniform(0, 2 * COPY_SECONDS)
        threading.Timer(after, os.kill, (os.getpid(), signal.SIGKILL)).start()
    if ROUND < KILLS and step + 1 == [5, 9, 14, 19][ROUND] + 2:
        time.sleep(60)  # The kill has not ended this round yet.
state.close()
tensors = [*net, *(optimizer.state[weight]["moment"] for weight in net)]
doublings = [[value.bit_length() - 1 for value in set(one.tolist())] for one in tensors]
print("doublings:", doublings, flush=True)
dist.destroy_process_group()
