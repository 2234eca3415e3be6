"""The base class of wrappers that save and restore a data loader's position."""

import abc
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from elastic_agent.runtime.frameworks.replay import draws

State = Mapping[str, Any]

END = object()  # returned instead of a batch at the end of a pass


def bare_state(done: int, own: Any = None) -> State:
    """Build the state for an unprepared trainer's checkpoint. `own` is the loader's own state."""
    return {"done": done, "own": own}


class ResumableLoader(abc.ABC):
    """Iterate over this in place of the loader. The batches and the random numbers are the same.

    To resume, call `load_state_dict`, and then `replay` or `finish_pass`. All three may change the
    global random generators, so restore those afterwards.
    """

    def __init__(self, loader: Any, draw_log: draws.DrawLog) -> None:
        self.loader, self._draws = loader, draw_log
        self._done, self.is_exhausted = 0, False  # in the current pass
        self._loaded: State | None = None  # kept until a pass resumes or begins
        self._resumed: Iterator[Any] | None = None  # for the next call of `iter`

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if (resumed := self._resumed) is not None:
            self._resumed = None
            return resumed
        self._loaded = None
        return self._batches(self._begin_pass())

    def hold(self) -> None:
        """Make the next pass empty, without touching the loader."""
        self._resumed = iter(())

    def state_dict(self, *, repeats_last: bool = False) -> State:
        """`repeats_last` means that the last batch was fetched but not trained on."""
        if self._loaded is not None:
            return self._loaded
        repeats_last = repeats_last and not self.is_exhausted
        return {
            "done": self._done,
            "is_exhausted": self.is_exhausted,
            "repeats_last": repeats_last,
            "draws": self._draws.state_dict(),
            **self._extra_state(repeats_last),
        }

    def load_state_dict(self, state: State, *, is_finished: bool) -> None:
        """`is_finished` means that training needs no more batches of the saved pass."""
        self._loaded = state

    @abc.abstractmethod
    def finish_pass(self) -> None:
        """Put the loader in its state after the saved pass, reading as little as possible."""

    def replay(self, any_rank: Callable[[bool], bool] = bool) -> bool:
        """Make the next `iter` continue the saved pass. Return False if replayed batches differ.

        Args:
            any_rank: A logical OR across ranks, which keeps loaders with collectives in step.
        """
        state = self._saved
        if "draws" in state:
            self._draws.load_state_dict(state["draws"])
        iterator, last, is_same = self._seek(any_rank)
        self._done, self.is_exhausted = state["done"], state.get("is_exhausted", False)
        self._loaded = None
        repeated = [last] if state.get("repeats_last") and last is not END else []
        self._resumed = chain(repeated, () if self.is_exhausted else self._batches(iterator))
        return is_same

    @property
    def _saved(self) -> State:
        assert self._loaded is not None, "load_state_dict() comes first"
        return self._loaded

    def _begin_pass(self) -> Iterator[Any]:
        self._draws.begin_pass()
        self._done, self.is_exhausted = 0, False
        return self._draws.record(draws.START, self._make_iterator)

    def _batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            batch = self._draws.record(self._done, self._fetch, iterator)
            if batch is END:
                self.is_exhausted = True
                return
            self._done += 1
            yield batch
            del batch

    @abc.abstractmethod
    def _make_iterator(self) -> Iterator[Any]: ...

    @abc.abstractmethod
    def _fetch(self, iterator: Iterator[Any]) -> Any:
        """Return the next batch for the training, or `END`."""

    @abc.abstractmethod
    def _extra_state(self, repeats_last: bool) -> dict[str, Any]:
        """Return what this kind of loader adds to the state."""

    @abc.abstractmethod
    def _seek(self, any_rank: Callable[[bool], bool]) -> tuple[Iterator[Any], Any, bool]:
        """Return the positioned iterator, its last batch, and whether the batches matched."""
