"""Tracks the collectives of a GPU backend that does not record when they start.

`ProcessGroupNCCL2` tells only that a collective was issued, and up to a second late that it has
ended. A stuck GPU and one that waits for it then look alike. So hooks on the process group record a
CUDA event before each collective: once that event has passed, the GPU has reached the collective.

The hooks run on the script's threads, and must never raise. All else runs on the probe's thread.
"""

from __future__ import annotations

import _thread
import time
import weakref
from collections import deque

from . import cuda_events
from .pending import LONG_WAIT, Pending

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOOK_ID = 0x7E5111E27  # any number that the script's own hooks are unlikely to have
_MOST_TRACKED = 4096  # for each group
_POINT_TO_POINT = ("SEND", "RECV")
_SUCCESS = 0  # c10d::WorkResult


class _Collective:
    def __init__(self, number: int | None, start: Any) -> None:
        self.number, self.start = number, start  # `start` is None if no events are recorded
        self.issued_at = time.monotonic()
        self.result: Any = None  # a future, which the backend completes when it next looks
        # At most one of `end` and `work` is set. Unlike `result`, they show the end without delay.
        self.end: Any = None
        self.work: Any = None
        self.keeps_work = False

    def has_succeeded(self) -> bool:
        """Whether the backend has noticed a success. This makes no CUDA call."""
        return bool(self.result.done() and self.result.value() == _SUCCESS)

    def has_ended(self) -> bool:
        if self.work is not None and self.work.is_completed():  # The call updates `result`.
            self.work = None
        return self.has_succeeded() or (self.end is not None and self.end.query())

    def has_started(self) -> bool | None:
        return None if self.start is None else bool(self.start.query())


class Tracker:
    """Tracks one process group. It keeps no reference to the group, which holds its hooks."""

    issued_by_all = 0  # in this process, also by groups that are gone

    def __init__(self, torch: Any, group: Any, backend: Any, records_events: bool) -> None:
        self.count = 0  # of the group's collectives, without sends and receives
        self.error: Exception | None = None  # a hook's error, which invalidates the counts
        self._cuda, self._backend = torch.cuda, backend
        self._records_events = records_events and cuda_events.driver() is not None
        self._device = group.bound_device_id
        self._issuing: dict[int, _Collective] = {}  # by thread, between the two hooks
        self._issued: deque[_Collective] = deque(maxlen=_MOST_TRACKED)
        self._appending = _thread.allocate_lock()
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        group.register_pre_hook(_HOOK_ID, self._before)
        group.register_post_hook(_HOOK_ID, self._after)

    def pending(self, group_name: str) -> list[Pending]:
        """Return the collectives that have not ended, the oldest first."""
        return [Pending(group_name, c.number, c.has_started()) for c in self._unfinished()]

    def status(self) -> tuple[int, bool]:
        """Return how many collectives have not ended, and whether the GPU is inside one."""
        unfinished = self._unfinished()
        # With only `result` to go by, a GPU that has moved on would still seem to be inside.
        exact = (c for c in unfinished if c.end is not None or c.work is not None)
        return len(unfinished), any(one.has_started() is not False for one in exact)

    def may_time_out_soon(self) -> bool:
        """Whether a collective has waited for half of the group's timeout, or for long."""
        oldest = next((c for c in self._issued.copy() if not c.has_succeeded()), None)
        limit = min(LONG_WAIT, self._backend.options._timeout.total_seconds() / 2)
        return oldest is not None and time.monotonic() - oldest.issued_at > limit

    def _unfinished(self) -> list[_Collective]:
        if self.error:
            raise self.error
        issued = self._issued.copy()
        if any(collective.start is not None for collective in issued):
            cuda_events.allow_queries(self._cuda, self._device)
        return [collective for collective in issued if not collective.has_ended()]

    def _before(self, call: Any) -> None:
        try:
            # A captured collective runs when its graph is replayed, which no hook sees.
            if self._cuda.is_current_stream_capturing():
                self._issuing.pop(_thread.get_ident(), None)
                return
            if call.name.name in _POINT_TO_POINT:
                number = None
            else:
                number = self.count = self.count + 1
            if self._device is None:  # The group is not bound to a GPU.
                self._device = next((t.device for t in call.input_tensors if t.is_cuda), None)
            collective = _Collective(number, self._record_event())
            if collective.start is not None and call.async_op:
                collective.keeps_work = self._has_lasting_buffers(call)
            self._issuing[_thread.get_ident()] = collective
        except Exception as error:
            self.error = error.with_traceback(None)

    def _after(self, call: Any) -> None:
        try:
            collective = self._issuing.pop(_thread.get_ident(), None)
            if collective is None:
                return
            Tracker.issued_by_all += 1
            collective.result = _result_of(call.work)
            if collective.result is None:
                return
            if not call.async_op:  # The collective is on the script's own stream.
                collective.end = self._record_event()
            elif collective.keeps_work:
                collective.work = call.work
            with self._appending:
                while self._issued and self._issued[0].has_succeeded():
                    self._issued.popleft()
                self._issued.append(collective)
        except Exception as error:
            self.error = error.with_traceback(None)

    def _record_event(self) -> Any:
        if not self._records_events or self._device is None:
            return None
        return self._cuda.current_stream(self._device).record_event()

    def _has_lasting_buffers(self, call: Any) -> bool:
        """Whether an earlier collective has used the same memory, as with DDP's buckets.

        Only its `Work` shows at once that an asynchronous collective has ended, but a `Work` keeps
        its tensors alive. Keeping the `Work` costs no memory if the script keeps those tensors
        anyway.
        """
        try:
            storages = [t.untyped_storage() for t in call.output_tensors or call.input_tensors]
        except RuntimeError:  # A sparse tensor has none.
            return False
        are_known = all(storage in self._buffers for storage in storages)
        self._buffers.update(storages)
        return are_known


def _result_of(work: Any) -> Any:
    """Return the future, or None if there is no work or gloo ran it, as in a group with both."""
    try:
        return None if work is None else work.get_future_result()
    except RuntimeError:
        return None
