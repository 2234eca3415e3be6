"""Turns a `WorkerSpec`'s entrypoint, a program or a callable, into a command line."""

import logging
import multiprocessing
import multiprocessing.spawn
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torch.distributed.elastic.agent.server import WorkerSpec

from elastic_agent.workers.environment import arguments
from rendezvous.errors import UsageError

log = logging.getLogger(__name__)

_CALL = str(Path(__file__).with_name("call.py"))


@dataclass(frozen=True)
class Invocation:
    """One worker's run of the entrypoint."""

    argv: list[str]
    exchange: IO[bytes] | None = None  # carries a callable and its result; see `call.py`

    @property
    def fds(self) -> dict[int, int]:
        return {self.exchange.fileno(): self.exchange.fileno()} if self.exchange else {}

    def result(self) -> Any:
        """Return what the callable returned. Call this after the worker has finished. It blocks."""
        if self.exchange is None:
            return None
        try:
            self.exchange.seek(0)
            data = self.exchange.read()
            return pickle.loads(data) if data else None
        except Exception as error:
            log.warning("a worker's return value cannot be unpickled, and is None: %r", error)
            return None


class Entrypoint:
    def __init__(self, spec: WorkerSpec, start_method: str) -> None:
        self._target = spec.entrypoint
        self._args = spec.args
        if callable(self._target):
            self._preparation = _preparation(start_method)
            try:
                pickle.dumps((self._target, self._args))
            except Exception as error:
                raise UsageError(
                    f"the entrypoint and its arguments cannot be pickled: {error}. Workers are new"
                    " processes: use a function at the top level of a module, and plain data."
                ) from None

    def invocation(self, local_rank: int, stack: ExitStack) -> Invocation:
        """Prepare one worker's run, which blocks. Its result is readable until `stack` closes."""
        args = arguments(self._args, local_rank)
        if not callable(self._target):
            return Invocation([str(word) for word in (self._target, *args)])
        exchange = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pickle.dump(self._preparation, exchange)
        pickle.dump((self._target, args), exchange)
        exchange.seek(0)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return Invocation([sys.executable, *flags, _CALL, str(exchange.fileno())], exchange)


def _preparation(start_method: str) -> dict[str, Any]:
    """Return what a new interpreter needs to match this one: path, directory and main module."""
    if start_method not in (known := multiprocessing.get_all_start_methods()):
        raise UsageError(f"unknown start method {start_method!r}. Use one of {', '.join(known)}.")
    data = multiprocessing.spawn.get_preparation_data("worker")
    return {**data, "authkey": bytes(data["authkey"]), "start_method": start_method}
