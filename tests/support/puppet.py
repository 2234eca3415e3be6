"""A worker that does what a test tells it to. It imports no torch, so it starts at once.

It notes its start in the `journal` of its working directory, runs `opening.py` if there is one, and
then runs each order that appears in `orders/PID`. Until then it blocks and ignores its peers, as a
rank in an NCCL collective does. It exits 0 when a file named `finish` appears.
"""

import fcntl
import json
import os
import signal  # noqa: F401 (for orders)
import struct
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])
ROUND = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
NODE = next(
    filter(None, map(os.environ.get, ("PET_NODE_NAME", "ON_NODE", "SLURMD_NODENAME"))), None
)


def note(what, **details):
    entry = {"what": what, "rank": RANK, "round": ROUND, "node": NODE, "pid": os.getpid()}
    with open("journal", "a") as journal:
        journal.write(json.dumps(entry | details | {"time": time.monotonic()}) + "\n")


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def lock(file, command, kind, round_):
    answer = fcntl.fcntl(file, command, struct.pack("hhqqi", kind, os.SEEK_SET, round_, 1, 0))
    return struct.unpack("hhqqi", answer)[0]


def arrive():
    """Byte r of one file is locked for as long as any process of round r lives."""
    rounds = os.open("rounds", os.O_RDWR | os.O_CREAT)
    lock(rounds, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, ROUND)
    alive = [
        other
        for other in range(1, ROUND)
        if lock(rounds, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, other) != fcntl.F_UNLCK
    ]
    master = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    note("started", world_size=int(os.environ["WORLD_SIZE"]), master=master, overlaps=alive)


def obey():
    order = Path("orders", str(os.getpid()))
    while not os.path.exists("finish"):
        if order.exists():
            code = order.read_text()
            order.unlink()
            exec(compile(code, "order", "exec"), globals())
        time.sleep(0.01)


if __name__ == "__main__":
    arrive()
    if os.path.exists("opening.py"):
        exec(compile(Path("opening.py").read_text(), "opening.py", "exec"), globals())
    obey()
    sys.exit(0)
