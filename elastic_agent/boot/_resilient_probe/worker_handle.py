"""The state that a worker's boot hooks share with `elastic_agent.runtime`."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

RECORDER = "_resilient_warm.recorder"


class WorkerHandle:
    """There is one in each worker. The runtime gets it from `runtime.probe.worker_handle`."""

    def __init__(self) -> None:
        self.recovery = ""  # the address at which `@recoverable` reaches the agent
        self.snapshot_server = ""  # the address of this round's snapshot server
        self.store_port = 0  # the port of this round's TCPStore
        self.beats = 0  # calls of `heartbeat` and of `commit`
        self.transfer_beats = 0  # rises while some rank's long transfer of a snapshot moves data
        self.is_state_closed = False  # The script has had a `State`, and has finished with it.
        # True if `@recoverable` has turned NCCL's watchdog off, so the agent must do its work.
        self.enforces_timeouts = False
        # True once a prepared trainer has resumed. A trainer that resumes near its last step can
        # finish before the agent asks, and the script's next one would seem to have started over.
        self.has_resumed = False
        self.on_new_round: Callable[[], None] = lambda: None

    def enter_round(self, variables: dict[str, str], snapshot_server: str) -> None:
        """Move a worker that has survived a round into the next one."""
        os.environ.update(variables)
        if recorder := getattr(sys.modules.get(RECORDER), "recorder", None):
            recorder.take_as_given(variables)
        self.snapshot_server, self.has_resumed = snapshot_server, False
        self.on_new_round()


handle = WorkerHandle()
