"""The state of this worker's collectives, whichever backends its process groups have.

The probe uses torch's private names only here and in `backends`, `cuda_events`, `flight_recorder`
and `tracker`.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from contextlib import suppress

from . import backends
from .backends import UnreadableBackendError
from .flight_recorder import FlightRecorders
from .pending import device_position, oldest
from .tracker import Tracker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

C10D = "torch.distributed.distributed_c10d"
TIMING = "TORCH_NCCL_ENABLE_TIMING"
TIMING_NAMES = (TIMING, "NCCL_ENABLE_TIMING")
TIMING_IS_OURS = "TORCHRUN_RESILIENT_TIMING"  # set if `TIMING` comes from the agent, not the user

_TRUE = ("1", "y", "yes", "t", "true")  # as torch reads a variable


def timing_prevents_overlap(environment: Any) -> bool:
    """With one connection to the GPU, a timing event makes a collective and a kernel take turns."""
    return bool(environment.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1")


class Collectives:
    """Only `watch_new_groups` may be called before torch is imported."""

    def __init__(self) -> None:
        self._is_timing_ours = bool(os.environ.pop(TIMING_IS_OURS, ""))
        self._timing_by_default = "0"  # used if no timing variable is set
        self._trackers: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()

    def watch_new_groups(self) -> None:
        after_import = __import__("_resilient_import_hook").after_import
        after_import(C10D, "_new_process_group_helper", self._wrap_making)
        after_import(C10D, "_register_process_group", self._wrap_registering)

    @functools.cached_property
    def recorders(self) -> FlightRecorders:
        return FlightRecorders(self._c10d)

    def counts(self) -> dict[str, int]:
        """Return how many collectives the script has asked for, by the name of the group."""
        return {name: self._count(group) for group, name in self._groups()}

    def sizes(self) -> dict[str, int]:
        """Return the number of ranks in each group."""
        return {name: group.size() for group, name in self._groups()}

    def tracked_status(self) -> tuple[tuple[int, int], bool]:
        """Return how many tracked collectives were enqueued and have ended, in all groups.

        Also returns whether the GPU is inside one.
        """
        enqueued = Tracker.issued_by_all
        statuses = [tracker.status() for tracker in self._live_trackers().values()]
        ended = enqueued - sum(unfinished for unfinished, _ in statuses)
        return (enqueued, ended), any(is_inside for _, is_inside in statuses)

    def may_be_aborted_soon(self) -> bool:
        """`ProcessGroupNCCL2` can abort as soon as it times out. The original waits a minute."""
        return any(tracker.may_time_out_soon() for tracker in self._live_trackers().values())

    def position(self) -> dict[str, Any]:
        """Describe how far the GPU, which may be many steps behind the CPU, and gloo have come."""
        on_device = self.recorders.pending_on_device()
        for name, tracker in self._live_trackers().items():
            on_device += tracker.pending(name)
        entered, is_stuck = device_position(on_device)
        # A group with both backends numbers gloo's collectives apart from those in `counts`.
        on_gpu = {name for one, name in self._groups() if backends.gpu_backend(self._c10d, one)}
        on_host = [one for one in self.recorders.pending_on_host() if one.group not in on_gpu]
        transfers = [one for one in on_device if one.number is None]
        return {
            "entered": entered,
            "device_stuck": is_stuck,
            "waits_on_gpu": bool(on_device),
            "unfinished": oldest(on_device + on_host),
            "may_be_queued": any(one.has_started is None for one in transfers),
        }

    def failure(self) -> str | None:
        return backends.nccl_failure(self._c10d)

    @property
    def _c10d(self) -> Any:
        return sys.modules[C10D]

    def _count(self, group: Any) -> int:
        if tracker := self._trackers.get(group):
            return tracker.count
        count = backends.sequence_number(self._c10d, group)
        backend = backends.gpu_backend(self._c10d, group)
        # A group that is still being made has no tracker yet, and no collectives either.
        if count and backend is not None and not backends.has_own_recorder(backend):
            raise UnreadableBackendError(f"the backend {backend.name()!r} cannot be tracked")
        return count

    def _live_trackers(self) -> dict[str, Tracker]:
        found = ((name, self._trackers.get(group)) for group, name in self._groups())
        return {name: tracker for name, tracker in found if tracker}

    def _groups(self) -> list[tuple[Any, str]]:
        return list(self._c10d._world.pg_names.items())

    def _wrap_making(self, make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def make_group(*args: Any, **kwargs: Any) -> Any:
            with suppress(Exception):  # The probe meets the same error, and says that it is blind.
                self._settle_timing()
                if not self._c10d.is_initialized():
                    self.recorders.ignore_earlier_groups()
            return make(*args, **kwargs)

        return make_group

    def _settle_timing(self) -> None:
        """Unset the agent's `TIMING` where it would do harm, before a backend reads it."""
        if not (self._is_timing_ours and os.environ.get(TIMING) == "1"):
            return
        if timing_prevents_overlap(os.environ):  # The script or its wrapper may have set that.
            del os.environ[TIMING]
        elif hasattr(self._c10d._world, "pg_flight_recorder_hooks"):
            # From 2.15 on, the variable makes the new backend hold each collective's tensors.
            del os.environ[TIMING]
            self._timing_by_default = "1"

    def _wrap_registering(self, register: Callable[..., Any]) -> Callable[..., Any]:
        """Hook registration, which every group goes through, even one split from another."""

        @functools.wraps(register)
        def register_group(name: str, group: Any) -> Any:
            with suppress(Exception):  # With no tracker, the probe says that it is blind.
                self._track(group)
            return register(name, group)

        return register_group

    def _track(self, group: Any) -> None:
        backend = backends.gpu_backend(self._c10d, group)
        if backend is None:
            return
        given = (os.environ[name] for name in TIMING_NAMES if name in os.environ)
        wants_starts = next(given, self._timing_by_default).lower() in _TRUE
        if backends.has_own_recorder(backend):
            if wants_starts:  # The variable may be gone, in a release that has both backends.
                backend._enable_collectives_timing()
        elif backends.error_of(backend):
            self._trackers[group] = Tracker(self._c10d.torch, group, backend, wants_starts)
