"""A launcher's real `main` in a real process, forked from one that has already imported torch.

That takes a tenth of a second in place of three. Tests of the launch itself do not use it.
"""

import ctypes
import importlib
import multiprocessing
import os
import sys
import threading

import psutil

_MAINS = {"torchrun": "torch.distributed.run", "resilient": "elastic_agent.cli.main"}
_CONTEXT = multiprocessing.get_context("forkserver")
_POLLING = threading.Lock()  # An exit code can be read only once, and a start reads them all.


def preload(*modules):
    """It has no effect after the first fork."""
    _CONTEXT.set_forkserver_preload(
        [*_MAINS.values(), "elastic_agent.launch.main", __name__, *modules]
    )


preload()


class Forked:
    """Has the part of `subprocess.Popen` that the tests use."""

    def __init__(self, command, *, env, cwd, log):
        ours, theirs = _CONTEXT.Pipe()
        self._child = _CONTEXT.Process(target=_main, args=(command, env, cwd, log, theirs))
        with ours, theirs:
            with _POLLING:
                self._child.start()
            # The fork server reaps a child as soon as it exits, so the child waits for this lookup.
            self.process = psutil.Process(self._child.pid)
            ours.send("begin")

    def poll(self):
        with _POLLING:
            return self._child.exitcode


def _main(command, env, cwd, log, parent):
    with parent:
        parent.recv()
    os.setsid()
    if namespace := env.get("TEST_NETWORK"):
        with open(namespace) as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = command
    sys.exit(importlib.import_module(_MAINS[command[0]]).main())
