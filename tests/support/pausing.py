"""A script whose rank 1 hangs or pauses in the middle. It runs under any launcher.

A hang comes only once. A pause, which ends after `--seconds`, comes in every round.
"""

import argparse
import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

HANGS = ("stop", "link", "sleep", "gil", "stall")
PAUSES = ("idle", "compile", "download")
STEPS, FAULT_AT = 80, 60
RANK = int(os.environ["RANK"])

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=HANGS + PAUSES)
parser.add_argument("--state", action="store_true")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--seconds", type=float, default=38)
args = parser.parse_args()

# Each uses its resource at a few times the rate of an idle process, and so spares the test machine.
WORK = {
    "compile": """
import time
while True:
    until = time.process_time() + 0.1
    while time.process_time() < until:
        pass
    time.sleep(0.5)
""",
    "download": """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
while True:
    sender.sendall(bytes(10_000))
    receiver.recv(10_000, socket.MSG_WAITALL)
    time.sleep(0.5)
""",
}


def note(what, **details):
    entry = {"what": what, "rank": RANK, "pid": os.getpid(), "time": time.monotonic(), **details}
    with open("journal", "a") as journal:
        journal.write(json.dumps(entry) + "\n")


def lose_all_packets():
    """Make the kernel drop what arrives on this process's TCP sockets, as a dead link does."""
    attach_filter, drop = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    program = struct.pack("HL", 1, ctypes.addressof(drop))
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as connection:
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.SOL_SOCKET, attach_filter, program)


def hang():
    if args.kind == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif args.kind == "link" and args.backend == "gloo":
        lose_all_packets()
    elif args.kind == "link":
        Path(os.environ["STANDIN_DIR"], "drop").touch()
    elif args.kind == "stall":
        Path(os.environ["STANDIN_DIR"], "stall-1").touch()
        torch.cuda._sleep(10**15)
    elif args.kind == "gil":
        mutex = ctypes.create_string_buffer(64)
        while True:
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    else:
        time.sleep(9999)


def pause():
    child = subprocess.Popen([sys.executable, "-ISc", WORK.get(args.kind, "")])
    time.sleep(args.seconds)
    child.kill()
    child.wait()


device = "cpu" if args.backend == "gloo" else "cuda"
if device == "cuda":
    os.environ["LOCAL_RANK"] = str(RANK)  # The test's nodes share their GPUs.
    torch.cuda.set_device(RANK)
dist.init_process_group(args.backend)
net = torch.nn.Module()
net.register_buffer("total", torch.zeros(1, dtype=torch.int64, device=device))
first, state = 0, None
if args.state:
    import elastic_agent

    state = elastic_agent.State(overhead=None)
    first = state.restore(net=net)
for step in range(first, STEPS):
    if (RANK, step) == (1, FAULT_AT) and not Path("has-hung").exists():
        note("last progress")
        if args.kind in HANGS:
            Path("has-hung").touch()
            hang()
        else:
            pause()
    time.sleep(0.05)
    ones = torch.ones(1, dtype=torch.int64, device=device)
    dist.all_reduce(ones)
    net.total += ones
    total = net.total.item()
    if state:
        state.commit(step + 1)
    if step == first:
        note("stepped")
note("ended", is_right=total == STEPS * dist.get_world_size())
dist.destroy_process_group()
