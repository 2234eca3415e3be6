"""The fork server: a worker's own command line, paused before the script begins.

`sitecustomize` calls `serve`, which does the script's imports and then waits. For each worker it
forks a keeper, which forks the worker. In the worker `serve` returns, and the interpreter opens and
runs the script as usual. So argv, `__main__`, tracebacks and exits need no imitation.

The agent sends commands of one word and one descriptor: `learn` with a recipe's file, or `fork`
with a keeper's channel. The server answers each with a JSON object.
"""

from __future__ import annotations

import gc
import importlib.util
import json
import os
import signal
import socket
import sys
import traceback
from collections import Counter
from contextlib import suppress

from .fresh_start import FreshStart
from .preload import ColdError, Preloader, RestartServer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

VARIABLE = "TORCHRUN_RESILIENT_SERVER"  # descriptors: the socket, then any pending recipe
MAX_PASSES = 10  # Finding and skipping one module that initializes CUDA takes up to three.

_KEEPER = os.path.join(os.path.dirname(__file__), "..", "..", "process", "keeper.py")


class _InWorker(BaseException):
    """Raised in a new worker, to unwind the frames that it inherited from its keeper."""

    def __init__(self, program: dict[str, Any]) -> None:
        # Keep `program` out of `args`, which a traceback prints: its variables may hold secrets.
        super().__init__()
        self.program = program


def serve() -> FreshStart:
    """Run the server. This returns only in a worker: the server must never run the script."""
    try:
        server = _Server()
        try:
            server.run()
        except _InWorker as forked:
            return server.become_worker(forked.program)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


class _Server:
    def __init__(self) -> None:
        self._environ, self._cwd = os.environ.copy(), os.getcwd()
        channel, *self._pending = map(int, os.environ.pop(VARIABLE).split())
        self._socket = socket.socket(fileno=channel)
        self._socket.set_inheritable(False)
        # Load the keeper by path, so that a script that never imports our package does not get it.
        spec: Any = importlib.util.spec_from_file_location("_resilient_keeper", _KEEPER)
        self._keeper: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._keeper)
        with open("/proc/self/comm", "rb") as file:
            self._name = file.read().strip()
        self._keeper.set_name(b"resilient-warm")
        self._preloader = Preloader()
        self._kept_fds: set[int] = set()

    def run(self) -> None:
        for recipe in self._pending:
            self._learn(recipe)
        while True:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Auto-reap: keepers report to the agent.
            command, fds, _, _ = socket.recv_fds(self._socket, 16, 1)
            if command == b"learn":
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                self._learn(fds[0])
            elif command == b"fork":
                self._fork(fds[0])
            else:
                os._exit(0)

    def become_worker(self, program: dict[str, Any]) -> FreshStart:
        """Reset what an exec would have reset: signals, descriptors, the name and the variables."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in _open_fds() - self._kept_fds - {target for target, _ in program["fds"]}:
            os.close(fd)
        self._keeper.set_name(self._name)
        os.environb.clear()
        raw = self._keeper.raw
        os.environb.update({raw(k): raw(v) for k, v in program["env"].items()})
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return FreshStart(self._preloader)

    def _learn(self, fd: int) -> None:
        with open(fd, "rb") as file:
            file.seek(0)
            recipe = json.load(file)
        try:
            self._preloader.load(recipe)
        except (RestartServer, ColdError) as error:
            passes = recipe.get("passes", 1)
            if isinstance(error, RestartServer) and passes < MAX_PASSES:
                self._restart(error.recipe | {"passes": passes + 1})
            self._socket.send(json.dumps({"unfit": str(error)}).encode())
            os._exit(0)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        gc.collect()
        # Otherwise each worker's garbage collector would write to, and so copy, every shared page.
        gc.freeze()
        self._kept_fds = _open_fds() - {self._socket.fileno()}
        # Count the modules that each worker must import. torch may have loaded some of `left_out`.
        late = Counter(n.partition(".")[0] for n in recipe["left_out"] if n not in sys.modules)
        del late["elastic_agent"]
        answer = {
            "read": sorted(self._preloader.read),
            "skipped": self._preloader.skipped,
            "late": dict(late.most_common()),
        }
        self._socket.send(json.dumps(answer).encode())

    def _restart(self, recipe: dict[str, Any]) -> NoReturn:
        fd = os.memfd_create("recipe", 0)
        with open(fd, "w", closefd=False) as file:
            json.dump(recipe, file)
        self._socket.set_inheritable(True)
        self._keeper.set_name(self._name)
        os.chdir(self._cwd)
        env = self._environ | {VARIABLE: f"{self._socket.fileno()} {fd}"}
        os.execve(sys.executable, sys.orig_argv, env)

    def _fork(self, channel: int) -> None:
        def launch(program: dict[str, Any]) -> NoReturn:
            raise _InWorker(program)

        if os.fork() == 0:
            self._socket.close()
            os.setsid()
            self._keeper.Keeper(channel, None, launch).run()
            os._exit(0)
        os.close(channel)
        self._socket.send(b"{}")


def _open_fds() -> set[int]:
    names = os.listdir("/proc/self/fd")
    return {int(name) for name in names if os.path.lexists(f"/proc/self/fd/{name}")}
