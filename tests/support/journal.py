"""How a test's script tells what it does, and takes orders. Its folder is on that script's path."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
OVERHEAD = 0.2  # With the default, a test on a busy machine waits a minute for three snapshots.


def note(what, **details):
    round_ = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) + 1
    entry = {"what": what, "rank": RANK, "round": round_, "pid": os.getpid(), **details}
    entry |= {"node": os.environ.get("PET_NODE_NAME"), "time": time.monotonic()}
    with open("journal", "a") as journal:
        journal.write(json.dumps(entry) + "\n")


def at(moment):
    if (order := Path("orders", f"{RANK}-{moment}")).exists():
        code = order.read_text()
        order.unlink()
        exec(code, vars(sys.modules["__main__"]))


def choose_gpu():
    """Return this rank's GPU. Ranks that share a GPU must look like separate hosts to NCCL."""
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo")
    return torch.device("cuda", RANK % torch.cuda.device_count())


def is_finished():
    """Whether any rank sees the file `finish`."""
    dist.all_reduce(votes := torch.tensor(int(os.path.exists("finish"))))
    return bool(votes)


class Steps:
    """Notes the steps of a framework's loop. A second loop makes as many as the first has."""

    last = None

    def __init__(self):
        self._first = None

    def begin(self, step):
        if self._first is None:
            self._first = step
            note("entered", step=step, is_warm="_resilient_warm.server" in sys.modules)

    def end(self, step):
        """Return whether that was the last."""
        if Steps.last is None:
            note("committed", step=step, since=step - self._first)
            at("pause")
            time.sleep(0.05)
            Steps.last = step if is_finished() else None
        return step == Steps.last


def again_unchanged():
    """Run the script once more, with no faults and without the line. This spares its imports."""
    sys.argv += ["--unchanged", "--folder", "calm"]
    runpy.run_path(sys.argv[0], run_name="again")
