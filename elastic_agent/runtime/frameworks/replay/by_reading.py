"""Restores the position of a stateless loader by reading the epoch again.

The epoch restarts with the random generators as they were, and the last few batches are compared
with their originals. For torch's `DataLoader` with a map-style dataset, only those few are loaded.
If they differ, all batches are loaded, which is slow but exact if all generators are known.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.frameworks.attributes import ChangedAttributes, keys_of
from elastic_agent.runtime.frameworks.replay import draws
from elastic_agent.runtime.frameworks.replay.loader import END, ResumableLoader, State
from elastic_agent.runtime.frameworks.replay.samples import BatchSample
from elastic_agent.runtime.frameworks.replay.workers import Workers, WorkerStates
from elastic_agent.runtime.heartbeat import heartbeat

_COMPARED = 4  # how many of the last batches must match in a replay
# A skipping replay loads this many batches. The first two are not compared: the fetch that loads
# them also starts the sampler, and so runs with the generator states of the pass's start.
_RELOADED = _COMPARED + 2
_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "transform")


class RereadLoader(ResumableLoader):
    def __init__(self, loader: Any) -> None:
        parts = _parts_of(loader)
        base = parts.get("loader.base_dataloader", loader)  # accelerate wraps torch's loader.
        tail = _RELOADED + getattr(base, "num_workers", 0)
        super().__init__(loader, draws.DrawLog(draws.generators_in(parts), recent=tail))
        self._workers = Workers.of(base, history=tail + 3)
        # accelerate's dispatcher takes several of its base loader's batches for each of its own.
        is_one_to_one = base is loader or hasattr(loader, "synchronized_generator")
        self._can_skip = bool(self._workers and self._workers.can_skip and is_one_to_one)
        # An iterator, such as a Python generator, continues where the previous pass left it.
        self._is_one_pass = isinstance(loader, Iterator) and not parts
        # In a map-style dataset, a container that changes is a cache, and may be huge.
        by_index = [path for path, part in parts.items() if _is_read_by_index(part)]
        self._attributes = ChangedAttributes(parts, only_numbers=by_index, with_strings=True)
        self._samples: deque[BatchSample | str | None] = deque(maxlen=_COMPARED)
        self._start: dict[str, Any] = {}  # the state at the start of the pass
        self._first_draws: draws.States | None = None  # These seed the persistent workers.
        self._has_warned = False

    def load_state_dict(self, state: State, *, is_finished: bool) -> None:
        """Also start persistent workers, before any hook changes the dataset that they copy."""
        super().load_state_dict(state, is_finished=is_finished)
        self._start, workers = state.get("start", {}), state.get("workers", {})
        self._first_draws = workers.get("first_draws")
        if is_finished:
            self._start_persistent_workers(workers.get("latest", {}))
        elif self._start.get("had_workers"):
            self._start_persistent_workers(self._worker_states(self._planned_skip()))

    def finish_pass(self) -> None:
        if self._is_one_pass:
            self.replay()
            self._resumed = None
        else:
            self._restore_parts()

    def _begin_pass(self) -> Iterator[Any]:
        if self._is_one_pass and self._done:
            return self._make_iterator()
        self._samples.clear()
        self._start = {"attributes": self._attributes.state_dict()}
        if workers := self._workers:
            workers.begin_pass()
            self._start |= {"workers": workers.latest, "had_workers": workers.are_running}
        return super()._begin_pass()

    def _make_iterator(self) -> Iterator[Any]:
        with self._intercepting():
            iterator: Iterator[Any] = iter(self.loader)
        return iterator

    def _next(self, iterator: Iterator[Any], *, is_first: bool) -> Any:
        if not is_first:
            return next(iterator, END)
        with self._intercepting():  # accelerate creates the inner iterator at the first fetch.
            return next(iterator, END)

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        if self._done == 1:
            self._note_first_draws()
        if self._draws.has_overflowed and not (self._can_skip or self._has_warned):
            self._has_warned = True
            notice(
                "warning: the data stream and the training step take turns to draw from one random "
                f"generator. If the stream shuffles with it, a restart after batch {self._done} of "
                "an epoch cannot be exact. Give the stream a generator of its own."
            )
        if (batch := self._next(iterator, is_first=not self._done)) is not END:
            self._samples.append(BatchSample(batch))
        return batch

    def _note_first_draws(self) -> None:
        if self._first_draws is None and self._done:
            self._first_draws = self._draws.entry(0) | self._draws.entry(draws.START)

    def _extra_state(self, repeats_last: bool) -> dict[str, Any]:
        self._note_first_draws()
        digests = [s.digest() if isinstance(s, BatchSample) else s for s in self._samples]
        state = {
            "start": self._start,
            "digests": digests,
            "attributes": self._attributes.state_dict(),
            "generators": self._draws.own_states(),
        }
        if workers := self._workers:
            skipped = self._skippable(self._done)
            state["workers"] = {
                "skipped": skipped,
                "when_skipped": workers.states_before(skipped),
                "first_draws": self._first_draws if workers.are_running else None,
                "latest": workers.latest if workers.are_running else {},
            }
        return state

    def _seek(self, any_rank: Callable[[bool], bool]) -> tuple[Iterator[Any], Any, bool]:
        held = self._attributes.state_dict(keys_of(self._saved.get("attributes", {})))
        skipped = self._planned_skip()
        iterator, last, is_same = self._read_again(skipped)
        if any_rank(bool(skipped) and not is_same):
            del iterator
            self._attributes.load_state_dict(held)
            if self._workers:
                self._workers.stop()
            if self._start.get("had_workers"):
                self._start_persistent_workers(self._worker_states(0))
            iterator, last, is_same = self._read_again(0)
        self._restore_parts()
        self._samples.extend(self._saved.get("digests", ()))
        return iterator, last, is_same

    def _read_again(self, skipped: int) -> tuple[Iterator[Any], Any, bool]:
        state = self._saved
        self._attributes.load_state_dict(self._start.get("attributes", {}))
        if self._workers:
            self._workers.begin_pass(skipped, self._worker_states(skipped))
        self._draws.set(self._draws.entry(draws.START))
        iterator, digests, done = self._make_iterator(), state.get("digests", []), state["done"]
        found, batch = [], END
        for index in range(skipped, done):
            heartbeat()
            self._draws.set(self._draws.entry(0 if index == skipped else index))
            if (batch := self._next(iterator, is_first=index == skipped)) is END:
                break
            if (
                index == skipped > 0
            ):  # The sampler has started, so the dataset can take its saved state.
                self._attributes.load_state_dict(state.get("attributes", {}))
            if index >= done - len(digests):
                found.append(BatchSample(batch).digest())
        return iterator, batch, found == digests

    def _planned_skip(self) -> int:
        state = self._saved
        skippable, workers = self._skippable(state["done"]), state.get("workers", {})
        if "digests" not in state:
            return skippable
        can_be_checked = None not in state["digests"] and workers.get("when_skipped") is not None
        return min(workers["skipped"], skippable) if can_be_checked else 0

    def _skippable(self, done: int) -> int:
        """Return how many batches to skip: a multiple of the workers, so each keeps its batches."""
        if not (self._can_skip and self._workers):
            return 0
        workers = max(self._workers.count, 1)
        return max(done - _RELOADED, 0) // workers * workers

    def _worker_states(self, skipped: int) -> WorkerStates:
        if skipped:
            return self._saved.get("workers", {}).get("when_skipped") or {}
        return self._start.get("workers") or {}

    def _start_persistent_workers(self, states: WorkerStates) -> None:
        if self._workers and self._workers.are_persistent and self._first_draws is not None:
            self._draws.set(self._first_draws)
            self._workers.start_idle(states)

    def _restore_parts(self) -> None:
        self._attributes.load_state_dict(self._saved.get("attributes", {}))
        self._draws.set(self._saved.get("generators", {}))

    def _intercepting(self) -> contextlib.AbstractContextManager[None]:
        return self._workers.intercepting() if self._workers else contextlib.nullcontext()


def _is_read_by_index(part: object) -> bool:
    return hasattr(part, "__getitem__") and not isinstance(part, IterableDataset)


def _parts_of(loader: object) -> dict[str, Any]:
    """Return the loader, its samplers, its dataset and so on, each under its path."""
    parts: dict[str, Any] = {}
    waiting = deque([("loader", loader)])
    while waiting:
        path, part = waiting.popleft()
        has_attributes = hasattr(part, "__dict__") and not isinstance(part, type)
        if has_attributes and not any(part is known for known in parts.values()):
            parts[path] = part
            waiting += [(f"{path}.{name}", vars(part).get(name)) for name in _PARTS]
    return parts
