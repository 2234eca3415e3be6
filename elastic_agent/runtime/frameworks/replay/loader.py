"""A wrapper around any iterable of batches that can save its place and come back to it."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch.utils.data import IterableDataset

from elastic_agent.runtime.frameworks.attributes import ChangedAttributes, keys_of
from elastic_agent.runtime.frameworks.replay import draws
from elastic_agent.runtime.frameworks.replay.samples import BatchSample
from elastic_agent.runtime.frameworks.replay.workers import Workers
from elastic_agent.runtime.heartbeat import heartbeat
from elastic_agent.runtime.notice import notice
from elastic_agent.runtime.state import objects

_COMPARED = 4  # the last batches that a replay must get right
# A replay that skips loads so many of the last batches. The first two are not compared, because
# the fetch that loads them also starts the sampler, and so has the generators of the pass's start.
_LOADED = _COMPARED + 2
_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "transform")
_END = object()


class ResumableLoader:
    """Iterate over this in place of the loader. The batches and the random numbers are the same.

    To resume, call `load_state_dict`, and then `replay` or `pass_over`. A replay changes the global
    random generators, so restore those afterwards.
    """

    def __init__(self, loader: Any, *, is_read_ahead: bool = False) -> None:
        """`is_read_ahead` says that `replay` may be asked to repeat the last batch."""
        self.loader, self._is_read_ahead = loader, is_read_ahead
        self.is_stateful = getattr(loader, "use_stateful_dataloader", objects.is_stateful(loader))
        # A Python generator, say, goes on in each pass from where the last one has left it.
        self._is_one_pass = isinstance(loader, Iterator) and not hasattr(loader, "__dict__")
        base = vars(loader).get("base_dataloader", loader) if _has_attributes(loader) else loader
        self._tail = _LOADED + getattr(base, "num_workers", 0)
        self._workers = None if self.is_stateful else Workers.of(base, self._tail + 3)
        # accelerate's dispatcher takes several of its base loader's batches for each of its own.
        self._is_one_to_one = base is loader or hasattr(loader, "synchronized_generator")
        parts = {} if self.is_stateful else _parts_of(loader)
        self._draws = draws.DrawLog(draws.generators_in(parts), self._tail)
        # A container that changes in a dataset that is read by index is a cache, of any size.
        by_index = [path for path, part in parts.items() if _is_read_by_index(part)]
        self._attributes = ChangedAttributes(parts, only_numbers=by_index, with_strings=True)
        self._samples: deque[BatchSample | str | None] = deque(maxlen=_COMPARED)
        self._done, self.is_exhausted = 0, False
        self._start: dict[str, Any] | None = None  # how things stood when the pass began
        self._first_draws: draws.States | None = None  # from which persistent workers are seeded
        self._state_before_fetch: Any = None
        self._loaded: Mapping[str, Any] | None = None  # until the next pass begins
        self._resumed: Iterator[Any] | None = None  # for the next call of `iter`

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if (resumed := self._resumed) is not None:
            self._resumed = None
            return resumed
        self._loaded = None
        if self._is_one_pass and self._start:
            return self._batches(self.loader)
        self._draws.begin_pass()
        self._samples.clear()
        self._done, self.is_exhausted = 0, False
        if self._workers:
            self._workers.begin_pass()
        self._start = {
            "attributes": self._attributes.state_dict(),
            "workers": self._workers.latest if self._workers else {},
            "had_workers": bool(self._workers and self._workers.are_running),
        }
        with self._draws.recording(draws.START), self._intercepting():
            iterator = iter(self.loader)
        return self._batches(iterator)

    def hold(self) -> None:
        """Have the next pass be empty, and leave the loader untouched."""
        self._resumed = iter(())

    def state_dict(self, *, repeats_last: bool = False) -> Mapping[str, Any]:
        """`repeats_last` says that the last batch has been fetched, and not trained on."""
        if self._loaded is not None:
            return self._loaded
        repeats_last = repeats_last and not self.is_exhausted
        state = {
            "done": self._done,
            "is_exhausted": self.is_exhausted,
            "repeats_last": repeats_last,
            "draws": self._draws.state_dict(),
        }
        if self.is_stateful:
            state["repeats_last"] = repeats_last = repeats_last and self._is_read_ahead
            own = self._state_before_fetch if repeats_last else self.loader.state_dict()
            return state | {"own": own}
        self._samples = deque(map(_digest_of, self._samples), maxlen=_COMPARED)
        state |= {
            "start": self._start,
            "digests": list(self._samples),
            "attributes": self._attributes.state_dict(),
            "generators": self._draws.own_states(),
        }
        if workers := self._workers:
            skipped = self._skippable(self._done)
            state["workers"] = {
                "first_draws": self._first_draws if workers.are_running else None,
                "skipped": skipped,
                "when_skipped": workers.states_before(skipped),
                "latest": workers.latest if workers.are_running else {},
            }
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, is_finished: bool) -> None:
        """Take the result of `state_dict`, or of `bare_state` if there is none.

        Persistent workers are started here, before any hook changes the dataset that they copy.

        Args:
            is_finished: Whether the pass has no batch left that the training will ask for.
        """
        self._loaded = state
        workers = state.get("workers", {})
        self._first_draws = workers.get("first_draws")
        if is_finished:
            self._start_persistent_workers(workers.get("latest", {}))
        elif (state.get("start") or {}).get("had_workers"):
            self._start_persistent_workers(self._worker_states(self._planned_skip()))

    def pass_over(self) -> None:
        """Leave the loader as it was after the loaded pass, and load no batch if that can be."""
        assert self._loaded is not None
        if self._is_one_pass:
            self.replay()
            self._resumed = None
        elif "own" in self._loaded:
            self.loader.load_state_dict(self._loaded["own"])
            iter(self.loader)  # A stateful loader begins afresh only in the pass after this one.
        else:
            self._restore_parts(self._loaded)

    def replay(self, any_rank: Callable[[bool], bool] = bool) -> bool:
        """Have the next `iter` go on with the loaded pass. Return False if its batches differ.

        Args:
            any_rank: Says whether any rank has given it True. A loader with collectives needs this.
        """
        state = self._loaded
        assert state is not None
        if "draws" in state:
            self._draws.load_state_dict(state["draws"])
        if "own" in state:
            iterator, last = self._resume_by_own_state(state)
            is_same = True
        else:
            held = self._attributes.state_dict(keys_of(state.get("attributes", {})))
            skipped = self._planned_skip()
            iterator, last, is_same = self._read_again(state, skipped)
            if any_rank(bool(skipped) and not is_same):
                del iterator
                self._attributes.load_state_dict(held)
                self._restart_workers(state)
                iterator, last, is_same = self._read_again(state, 0)
            self._restore_parts(state)
        self._done, self.is_exhausted = state["done"], state.get("is_exhausted", False)
        self._samples.extend(state.get("digests", ()))
        self._start, self._loaded = state.get("start"), None
        rest = iter(()) if self.is_exhausted else self._batches(iterator)
        repeated = [last] if state.get("repeats_last") and last is not _END else []
        self._resumed = chain(repeated, rest)
        return is_same

    def _batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            if self.is_stateful and self._is_read_ahead:
                self._state_before_fetch = copy.deepcopy(self.loader.state_dict())
            had_overflowed = self._draws.has_overflowed
            with self._draws.recording(self._done):
                batch = self._fetch(iterator, is_first=not self._done)
            if self._first_draws is None and not self._done:
                self._first_draws = self._draws.entry(0) | self._draws.entry(draws.START)
            if batch is _END:
                self.is_exhausted = True
                return
            if self._draws.has_overflowed and not had_overflowed:
                self._warn_of_overflow()
            self._done += 1
            if not self.is_stateful:
                self._samples.append(BatchSample(batch))
            yield batch
            del batch

    def _fetch(self, iterator: Iterator[Any], *, is_first: bool) -> Any:
        if not is_first:
            return next(iterator, _END)
        with self._intercepting():  # accelerate makes its base loader's iterator only now.
            return next(iterator, _END)

    def _resume_by_own_state(self, state: Mapping[str, Any]) -> tuple[Iterator[Any], Any]:
        self.loader.load_state_dict(state["own"])
        self._draws.set(self._draws.entry(draws.START))
        iterator, last = iter(self.loader), _END
        if state.get("repeats_last"):
            self._state_before_fetch = state["own"]
            self._draws.set(self._draws.entry(state["done"] - 1))
            last = next(iterator, _END)
        return iterator, last

    def _read_again(
        self, state: Mapping[str, Any], skipped: int
    ) -> tuple[Iterator[Any], Any, bool]:
        """Return the iterator, the last batch, and whether the last few were as before."""
        self._attributes.load_state_dict((state.get("start") or {}).get("attributes", {}))
        if self._workers:
            self._workers.begin_pass(skipped, self._worker_states(skipped))
        self._draws.set(self._draws.entry(draws.START))
        with self._intercepting():
            iterator = iter(self.loader)
        digests, done = state.get("digests", []), state["done"]
        found, batch = [], _END
        for index in range(skipped, done):
            heartbeat()
            self._draws.set(self._draws.entry(0 if index == skipped else index))
            if (batch := self._fetch(iterator, is_first=index == skipped)) is _END:
                break
            if index == skipped > 0:  # The sampler has started, and the dataset is as it is now.
                self._attributes.load_state_dict(state.get("attributes", {}))
            if index >= done - len(digests):
                found.append(BatchSample(batch).digest())
        return iterator, batch, found == digests

    def _planned_skip(self) -> int:
        state = self._loaded
        assert state is not None
        if "digests" not in state:
            return self._skippable(state["done"])
        workers = state.get("workers", {})
        can_be_checked = None not in state["digests"] and workers.get("when_skipped") is not None
        return min(workers["skipped"], self._skippable(state["done"])) if can_be_checked else 0

    def _skippable(self, done: int) -> int:
        """The result is a multiple of the number of workers, so that each gets its own batches."""
        if not (self._workers and self._workers.can_skip and self._is_one_to_one):
            return 0
        workers = max(self._workers.count, 1)
        return max(done - _LOADED, 0) // workers * workers

    def _worker_states(self, skipped: int) -> Any:
        state = self._loaded
        assert state is not None
        if skipped:
            return state.get("workers", {}).get("when_skipped") or {}
        return (state.get("start") or {}).get("workers", {})

    def _start_persistent_workers(self, states: Any) -> None:
        if self._workers and self._workers.are_persistent and self._first_draws is not None:
            self._draws.set(self._first_draws)
            self._workers.start_idle(states)

    def _restart_workers(self, state: Mapping[str, Any]) -> None:
        if self._workers:
            self._workers.stop()
            if (state.get("start") or {}).get("had_workers"):
                self._start_persistent_workers(self._worker_states(0))

    def _restore_parts(self, state: Mapping[str, Any]) -> None:
        self._attributes.load_state_dict(state.get("attributes", {}))
        self._draws.set(state.get("generators", {}))

    def _intercepting(self) -> contextlib.AbstractContextManager[None]:
        return self._workers.intercepting() if self._workers else contextlib.nullcontext()

    def _warn_of_overflow(self) -> None:
        if not (self.is_stateful or (self._workers and self._workers.can_skip)):
            notice(
                "warning: the data stream and the training step take turns to draw from one random "
                f"generator. If the stream shuffles with it, a restart after batch {self._done} of "
                "an epoch cannot be exact. Give the stream a generator of its own."
            )


def bare_state(done: int) -> dict[str, Any]:
    """The state of a loader of which only the number of batches that are done is known."""
    return {"done": done}


def _digest_of(sample: BatchSample | str | None) -> str | None:
    return sample.digest() if isinstance(sample, BatchSample) else sample


def _has_attributes(part: object) -> bool:
    return hasattr(part, "__dict__") and not isinstance(part, type)


def _is_read_by_index(part: object) -> bool:
    return hasattr(part, "__getitem__") and not isinstance(part, IterableDataset)


def _parts_of(loader: object) -> dict[str, Any]:
    """Return the loader, its samplers, its dataset and so on, each under its path."""
    parts: dict[str, Any] = {}
    waiting = deque([("loader", loader)])
    while waiting:
        path, part = waiting.popleft()
        if _has_attributes(part) and not any(part is known for known in parts.values()):
            parts[path] = part
            waiting += [(f"{path}.{name}", vars(part).get(name)) for name in _PARTS]
    return parts
