"""torchrun's real `main` in a real process, forked from one that has already imported torch.

That takes a tenth of a second in place of three. Tests of the launch itself do not use it.
"""

import ctypes
import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch.distributed.run", "elastic_agent.launch", __name__])


class ForkedTorchrun:
    """Has the part of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, *, env, cwd, log):
        self._process = _CONTEXT.Process(target=_main, args=(arguments, env, cwd, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode


def _main(arguments, env, cwd, log):
    from torch.distributed.run import main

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
    sys.argv = ["torchrun", *arguments]
    main()
