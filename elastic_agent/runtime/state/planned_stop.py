"""In a planned stop, has all ranks take a snapshot at their next commit, and wait there."""

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta

import torch.distributed as dist

from elastic_agent.runtime.errors import Cancelled
from elastic_agent.runtime.local_channel import LocalChannel
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import in_thread

# A rank that has not proposed a commit to stop at within this time is dead or frozen.
PROPOSAL_WAIT = timedelta(seconds=5)


class PlannedStop:
    def __init__(
        self, orders: LocalChannel, collectives: StoreCollectives, timeout: Callable[[], float]
    ) -> None:
        """`timeout` returns the most seconds to wait for the commit at which the ranks stop."""
        self._orders, self._timeout = orders, timeout
        self._connect = collectives.clone
        self._collectives: StoreCollectives | None = None
        self._changed = threading.Condition()
        self._commits = 0
        self._is_agreeing = self._is_released = False
        self._at: int | None = None  # the commit to stop at
        self._snapshot: Future[None] | None = None
        self._listening = in_thread(self._listen)

    def is_due(self) -> bool:
        """Call this at every commit. If it is true, take a snapshot and `wait`."""
        with self._changed:
            self._commits += 1
            self._changed.wait_for(lambda: self._is_released or not self._is_agreeing)
            return self._commits == self._at

    def wait(self, snapshot: Future[None]) -> None:
        """Block until the agent signals the workers, as any further step would be lost."""
        with self._changed:
            self._snapshot = snapshot
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_released)

    def cut_off(self) -> None:
        """Release the training thread, and stop listening. Any thread may call this."""
        self._release()
        self._orders.shut_down()

    def close(self) -> None:
        self.cut_off()
        if self._collectives:
            self._collectives.cancel()
        futures.wait([self._listening], timeout=1)

    def _listen(self) -> None:
        try:
            with contextlib.closing(self._orders), contextlib.suppress(OSError):
                while (order := self._orders.receive()) and order[0] == "stop":
                    with contextlib.suppress(Cancelled, dist.DistError):
                        self._take_last_snapshot(order[1])
                    self._orders.send("stopped")
        finally:
            self._release()

    def _take_last_snapshot(self, seconds: float) -> None:
        self._collectives = collectives = self._connect()
        collectives.timeout, collectives.cancels_at_timeout = PROPOSAL_WAIT, True
        with self._changed:
            self._is_agreeing, proposal = True, self._commits + 1
        try:
            [self._at] = collectives.maximum("stop", [proposal])
        finally:
            with self._changed:
                self._is_agreeing = False
                self._changed.notify_all()
        with self._changed:
            timeout = min(seconds, self._timeout())
            self._changed.wait_for(lambda: self._snapshot or self._is_released, timeout)
        if self._snapshot:
            futures.wait([self._snapshot], seconds)

    def _release(self) -> None:
        with self._changed:
            self._is_released = True
            self._changed.notify_all()
