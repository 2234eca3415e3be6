"""Notes all that a script could tell a warm start by, and then obeys like the puppet."""
# ruff: noqa: E402

import atexit
import gc
import os
import sys

BEFORE = {"modules": [name for name in ("torch", "numpy", "sympy") if name in sys.modules]}
os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "3"
os.environ["WANDB_API_KEY"] = os.environ["TORCH_SECRET"] = "hunter2"

import importlib.util

BEFORE["origin"] = importlib.util.find_spec("torch").origin

import pickle
import random
import signal
import threading

import numpy
import own
import puppet
import torch
import torch._inductor.config

import elastic_agent


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index**2


def facts():
    own_fds = {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    loaders = {
        method: torch.utils.data.DataLoader(
            Squares(), num_workers=1, multiprocessing_context=method
        )
        for method in ("fork", "spawn")[: 2 - puppet.RANK]
    }
    return BEFORE | {
        "env": dict(os.environ),
        "argv": [sys.argv, sys.orig_argv, sys.path, os.getcwd(), repr(sys.flags)],
        "main": [__name__, __file__, repr(__spec__), type(__loader__).__name__, __doc__],
        "pickled": repr(type(pickle.loads(pickle.dumps(Squares())))),
        "signals": [repr(signal.getsignal(n))[:30] for n in sorted(signal.valid_signals())],
        "mask": [*signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1)],
        "session": os.getsid(0) == os.getpid(),
        "name": open("/proc/self/comm").read(),
        "streams": [
            (s.write_through, s.line_buffering, s.encoding) for s in (sys.stdout, sys.stderr)
        ],
        "fds": sorted(
            os.path.basename(path).partition(":")[0]
            for path in own_fds.values()
            if "fd/" not in path or ":" in path
        ),
        "threads": [threading.active_count(), torch.get_num_threads()],
        "collector": [gc.isenabled(), gc.get_threshold()],
        "cpus": sorted(os.sched_getaffinity(0)),
        "read at import": [
            str(torch.distributed.get_debug_level()),
            torch._inductor.config.compile_threads,
        ],
        "loaded": {method: [int(batch) for batch in loader] for method, loader in loaders.items()},
        "own": own.VERSION,
    }


if __name__ == "__main__":
    atexit.register(puppet.note, "atexit")
    seeds = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    puppet.note(
        "facts", facts=facts(), seeds=seeds, is_warm="_resilient_warm.server" in sys.modules
    )
    elastic_agent.heartbeat()
    puppet.arrive()
    puppet.obey()
