"""Patches torch's `DataLoader` to skip batches without loading them.

A worker process draws its augmentations from its own generators, so skipping a batch would change
all later batches. Each worker therefore sends its generator states along with its batches, and a
new worker starts from those states.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from elastic_agent.runtime.frameworks.patching import Patches, replaced
from elastic_agent.runtime.frameworks.replay import draws

WorkerStates = dict[int, draws.States]  # by the worker's id

_NEVER = sys.maxsize


class Workers:
    def __init__(self, loader: DataLoader[Any], history: int) -> None:
        """`history` is how many batches back `states_before` must reach."""
        self._loader, self._history_size = loader, history
        self.count = loader.num_workers
        self.are_persistent = bool(self.count and loader.persistent_workers)
        self.can_skip = not isinstance(loader.dataset, IterableDataset)
        self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler: _SkippingSampler | None = None  # the current iterator's sampler
        self._skipped, self._received = 0, 0
        self.latest: WorkerStates = {}
        self._history: dict[int, WorkerStates] = {}

    @classmethod
    def of(cls, loader: Any, history: int) -> "Workers | None":
        """Return None unless the loader iterates as torch's own does, and has not begun to."""
        methods = ("__iter__", "_get_iterator")
        is_torchs = all(getattr(type(loader), m, None) is getattr(DataLoader, m) for m in methods)
        return cls(loader, history) if is_torchs and loader._iterator is None else None

    @property
    def are_running(self) -> bool:
        """Whether persistent workers are left from an earlier pass."""
        return self._loader._iterator is not None

    def begin_pass(self, skipped: int = 0, states: WorkerStates | None = None) -> None:
        """Call this before the pass's iterator is made. `states` are for workers yet to start."""
        if states is not None or not self.are_running:
            self.latest = dict(states or {})
        self._skipped = self._received = skipped
        self._history = {skipped: self.latest}
        if self._sampler is not None:
            self._sampler.skipped = skipped

    def states_before(self, index: int) -> WorkerStates | None:
        return self._history.get(index) if self.count else {}

    def start_idle(self, states: WorkerStates) -> None:
        """Restart the persistent workers, without giving them a batch to load."""
        self.stop()
        self.begin_pass(_NEVER, states)
        with self.intercepting():
            iter(self._loader)

    def stop(self) -> None:
        self._loader._iterator = None

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        """The loader must make its iterator within this block."""
        return replaced(self._loader, "_get_iterator", self._make_iterator)

    def _make_iterator(self) -> Any:
        loader = self._loader
        self._sampler = _SkippingSampler(getattr(loader, self._sampler_name), self._skipped)
        with Patches() as patches:
            patches.replace(loader, self._sampler_name, self._sampler)
            if self.count:
                patches.replace(loader, "collate_fn", _ReportingCollate(loader.collate_fn))
                restoring = partial(_init_worker, loader.worker_init_fn, self.latest)
                patches.replace(loader, "worker_init_fn", restoring)
            iterator = DataLoader._get_iterator(loader)
        if self.count:
            # A strong reference would keep the workers alive until the next garbage collection.
            next_data = weakref.WeakMethod(iterator._next_data)
            vars(iterator)["_next_data"] = lambda: self._receive(next_data())
        return iterator

    def _receive(self, next_data: Any) -> Any:
        batch, worker, states = next_data()
        if states:
            self.latest = self.latest | {worker: states}
        self._received += 1
        self._history[self._received] = self.latest
        self._history.pop(self._received - self._history_size, None)
        return batch


class _SkippingSampler:
    def __init__(self, sampler: Any, skipped: int) -> None:
        self._sampler, self.skipped = sampler, skipped

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self.skipped == _NEVER else islice(self._sampler, self.skipped, None)

    def __len__(self) -> int:
        return len(self._sampler)


class _ReportingCollate:
    """Runs in a worker, and adds its generator states to the first batch and after each change."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self._sent: draws.States = {}

    def __call__(self, samples: Any) -> tuple[Any, int, draws.States]:
        batch, worker = self._collate(samples), get_worker_info()
        assert worker
        states = draws.states_of(_generators_of(worker))
        is_new, self._sent = states != self._sent, states
        return batch, worker.id, states if is_new else {}


def _init_worker(init: Callable[[int], None] | None, states: WorkerStates, worker_id: int) -> None:
    if init:
        init(worker_id)
    draws.set_states(_generators_of(get_worker_info()), states.get(worker_id, {}))


def _generators_of(worker: Any) -> Mapping[str, Any]:
    return draws.global_generators() | draws.generators_in({"dataset": worker.dataset})
