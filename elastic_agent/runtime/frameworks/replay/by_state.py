"""Restores a loader's position through its own `state_dict` and `load_state_dict`.

Between two passes that state is ambiguous: many loaders report the end of the previous pass until
they yield the next batch. So the state from before a pass's last batch is saved, and that batch is
fetched again on resume, which leaves any loader as it was.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from elastic_agent.runtime.frameworks.replay import draws
from elastic_agent.runtime.frameworks.replay.loader import END, ResumableLoader, State


class StatefulLoader(ResumableLoader):
    def __init__(self, loader: Any, is_read_ahead: bool, is_last_fetch: Callable[[], bool]) -> None:
        super().__init__(loader, draws.DrawLog({}, recent=1))
        self._is_read_ahead, self._is_last_fetch = is_read_ahead, is_last_fetch
        # The state of torchdata's `StatefulDataLoader` is valid at any time.
        self._is_always_valid = isinstance(loader, DataLoader)
        self._fetches = 0  # in all passes
        self._before_fetch: Any = None  # the state before the last fetch, if that was kept
        self._pending_state: Any = None  # a loaded state, until the loader's next batch
        self._may_be_at_end = False  # The loaded state may be from the end of a pass.

    def load_state_dict(self, state: State, *, is_finished: bool) -> None:
        super().load_state_dict(state, is_finished=is_finished)
        self._fetches, self._before_fetch = state.get("fetches", 2), state.get("before_fetch")
        has_no_batch_yet = state["done"] <= state.get("repeats_last", False)
        self._may_be_at_end = is_finished or has_no_batch_yet or state.get("is_exhausted", False)

    def finish_pass(self) -> None:
        if self._before_fetch is not None:
            self._fetch_again()
        elif self._load(self._saved.get("own")) and not self._saved.get("is_exhausted"):
            iter(self.loader)  # An iterator consumes the state, so the next pass starts afresh.

    def _make_iterator(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.loader)
        return self._restart_if_empty(iterator) if self._may_be_at_end else iterator

    def _restart_if_empty(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """If the first pass is empty, it was only the end of the saved pass, so start another."""
        self._may_be_at_end = False
        first = next(iterator, END)
        yield from self.loader if first is END else chain([first], iterator)

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        is_kept = self._is_read_ahead or (not self._is_always_valid and self._is_last_fetch())
        before = copy.deepcopy(self._own_state()) if is_kept else None
        self._pending_state = None
        if (batch := next(iterator, END)) is END:
            self._before_fetch = None
        else:
            self._fetches, self._before_fetch = self._fetches + 1, before
        return batch

    def _extra_state(self, repeats_last: bool) -> dict[str, Any]:
        repeats_last = repeats_last and self._is_read_ahead
        # Few loaders expect to be given a state from before their very first batch.
        is_unused = self._fetches <= repeats_last and not self._is_always_valid
        own = self._before_fetch if repeats_last else self._own_state()
        return {
            "repeats_last": repeats_last,
            "fetches": self._fetches,
            "own": None if is_unused else own,
            "before_fetch": None if is_unused or self._is_always_valid else self._before_fetch,
        }

    def _seek(self, any_rank: Callable[[bool], bool]) -> tuple[Iterator[Any], Any, bool]:
        state = self._saved
        if state["done"] == 0 and self._before_fetch is not None:
            self._fetch_again()
        else:
            self._load(state.get("own"))
        if state.get("is_exhausted"):
            return iter(()), END, True
        self._draws.set(self._draws.entry(draws.START))
        iterator, last = self._make_iterator(), END
        if state.get("repeats_last"):
            self._draws.set(self._draws.entry(state["done"] - 1))
            self._before_fetch, last = state["own"], next(iterator, END)
            self._pending_state = None
        return iterator, last, True

    def _own_state(self) -> Any:
        """Return the loader's state. Some loaders apply a loaded state only at the next fetch."""
        is_stale = self._pending_state is not None and not self._is_always_valid
        return self._pending_state if is_stale else self.loader.state_dict()

    def _fetch_again(self) -> None:
        self._load(self._before_fetch)
        next(iter(self.loader), END)
        self._pending_state = None

    def _load(self, own: Any) -> bool:
        """Return whether there was a state. The loader gets a copy, which it may change."""
        self._pending_state = own
        if own is not None:
            self.loader.load_state_dict(copy.deepcopy(own))
        return own is not None
