"""torch's file timer, with which a worker has itself killed if a step takes too long.

This overrides the private `FileTimerServer._reap_worker`.
"""

import os
import tempfile
import uuid
from contextlib import ExitStack, suppress

from torch.distributed.elastic.timer import FileTimerServer

_ENABLE = "TORCHELASTIC_ENABLE_FILE_TIMER"
_FILE = "TORCHELASTIC_TIMER_FILE"


class _Server(FileTimerServer):
    def _reap_worker(self, worker_pid: int, signal: int) -> bool:
        """Kill the worker, but not the agent as torch would: the agent must restart the round."""
        return worker_pid == os.getpid() or super()._reap_worker(worker_pid, signal)


def start(job_id: str, stack: ExitStack) -> dict[str, str]:
    """If the timer is enabled, serve it until `stack` closes. Return the workers' variables."""
    if os.environ.get(_ENABLE) != "1":
        return {}
    path = os.environ.get(_FILE) or f"{tempfile.gettempdir()}/watchdog_timer_{uuid.uuid4()}"
    server = _Server(path, job_id, max_interval=0.1, daemon=True)
    server.start()
    stack.callback(server.stop)
    stack.callback(_wake_server, path)
    return {_FILE: path}


def _wake_server(path: str) -> None:
    """Connect once, because even a stopped server's thread waits for its first client."""
    with suppress(OSError):
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
