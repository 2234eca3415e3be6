"""A launcher's real `main` in a real process, forked from one that has already imported torch.

That takes a tenth of a second in place of three. Tests of the launch itself do not use it.
"""

import ctypes
import importlib
import multiprocessing
import os
import sys
import threading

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
        self._process = _CONTEXT.Process(target=_main, args=(command, env, cwd, log))
        with _POLLING:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _POLLING:
            return self._process.exitcode


def _main(command, env, cwd, log):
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
