"""Wraps each training loader of a Lightning trainer in a `ResumableLoader`."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from elastic_agent.runtime.frameworks.lightning_package import fabric_module
from elastic_agent.runtime.frameworks.patching import Patches, replaced
from elastic_agent.runtime.frameworks.replay import draws, resumable
from elastic_agent.runtime.frameworks.replay.loader import ResumableLoader, bare_state
from elastic_agent.runtime.state import generators
from elastic_agent.runtime.state.stateful import is_stateful


class TrainingData:
    """Saves and restores the data position. Only the iterator has the wrappers: hooks see none."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._length_of = fabric_module(trainer, "utilities.data").sized_len
        self._loaders: list[ResumableLoader] = []
        self._setup_generators: draws.States = {}  # from before the last `train_dataloader()`
        self._is_holding = False
        self._loaded: Mapping[str, Any] | None = None  # kept until an epoch resumes or begins
        patches.wrap(self._loop, "setup_data", self._setup_data)
        patches.wrap(self._loop.epoch_loop, "on_run_start", self._begin_epoch)

    def state_dict(self, *, repeats_last: bool) -> Mapping[str, Any]:
        """`repeats_last` means that the step for the last fetched batch is not finished."""
        if self._loaded is not None:
            return self._loaded
        fetcher = self._loop._data_fetcher
        # If a loader has no length, Lightning fetches one batch ahead.
        repeats_last = repeats_last or bool(getattr(fetcher, "batches", None))
        return {
            "loaders": [loader.state_dict(repeats_last=repeats_last) for loader in self._loaders],
            "fetched": fetcher.fetched - repeats_last,
            "is_used_up": fetcher.done and not repeats_last,
            "cycled": list(getattr(fetcher.combined_loader._iterator, "_consumed", ())),
            "set_up_in_epoch": self._loop._last_train_dl_reload_epoch,
            "setup_generators": self._setup_generators,
            "has_validation_workers": any(map(_has_workers, self._validation_loaders())),
        }

    def set_up(self, saved: Mapping[str, Any] | None, own_states: list[Any], done: int) -> None:
        """Recreate the loaders as they were created before, without reading from them.

        Args:
            own_states: The states that Lightning has saved for the stateful loaders.
            done: How many batches of the epoch have been trained on.
        """
        with Patches() as patches:
            patches.replace(self, "_is_holding", True)
            if saved:
                epochs = self._loop.epoch_progress.current
                patches.replace(epochs, "processed", saved["set_up_in_epoch"])
                patches.replace(epochs, "completed", saved["set_up_in_epoch"])
                draws.set_global_states(saved["setup_generators"])
            self._loop.setup_data()
        if not saved or len(saved["loaders"]) != len(self._loaders):
            saved = self._from_count(own_states, done)
        self._loaded = saved

    def load(self, *, is_finished: bool) -> None:
        """Call this after `set_up`, and before any hook of the training."""
        assert self._loaded is not None
        with generators.preserved():
            for loader, state in zip(self._loaders, self._loaded["loaders"], strict=True):
                loader.load_state_dict(state, is_finished=is_finished)
            if self._loaded.get("has_validation_workers"):
                self._start_validation_workers()

    def finish_pass(self) -> None:
        for loader in self._loaders:
            loader.finish_pass()

    def replay(self) -> bool:
        """Restore the fetcher's position. Return whether the replayed batches matched."""
        saved, fetcher = self._loaded, self._loop._data_fetcher
        assert saved is not None
        are_same = [loader.replay() for loader in self._loaders]
        with self._wrapped():
            iter(fetcher)
        if saved.get("cycled"):
            fetcher.combined_loader._iterator._consumed = list(saved["cycled"])
        fetcher.fetched += saved["fetched"]
        fetcher.combined_loader._iterator._idx += saved["fetched"]
        self._loaded = None
        return all(are_same)

    def _from_count(self, own_states: list[Any], done: int) -> dict[str, Any]:
        """Derive the loaders' positions from the batch count of an unprepared checkpoint."""
        own, states = iter(own_states), []
        is_cycling = self._loop._combined_loader._mode == "max_size_cycle"
        for loader in self._loaders:
            length = self._length_of(loader) if is_cycling else None
            in_pass = (done - 1) % length + 1 if done and length else done
            own_state = next(own, None) if is_stateful(loader.loader) else None
            states.append(bare_state(in_pass, own_state))
        return {"loaders": states, "fetched": done}

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        states = draws.global_states()

        def is_last_fetch() -> bool:
            fetcher = self._loop._data_fetcher
            return bool(fetcher.fetched + 1 == fetcher.length)

        def wrap_loaders() -> None:
            """Lightning calls this when it has made the loaders, just before it iterates."""
            self._setup_generators, self._loaded = states, None
            loaders = self._loop._combined_loader.flattened
            is_read_ahead = any(self._length_of(loader) is None for loader in loaders)
            known = {id(wrapper.loader): wrapper for wrapper in self._loaders}
            wrap = partial(resumable, is_read_ahead=is_read_ahead, is_last_fetch=is_last_fetch)
            self._loaders = [known.pop(id(x)) if id(x) in known else wrap(x) for x in loaders]
            for loader in self._loaders if self._is_holding else ():
                loader.hold()
            patches.enter_context(self._wrapped())

        with Patches() as patches:
            patches.replace(self._loop, "_load_combined_loader_states", wrap_loaders)
            setup_data()

    def _begin_epoch(self, on_run_start: Callable[[Any], None], fetcher: Any) -> None:
        self._loaded = None
        with self._wrapped():
            on_run_start(fetcher)

    def _wrapped(self) -> contextlib.AbstractContextManager[None]:
        combined = self._loop._combined_loader
        return replaced(combined, "_flattened", self._loaders or combined.flattened)

    def _validation_loaders(self) -> list[Any]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _start_validation_workers(self) -> None:
        """Start persistent workers early, so that drawing their seed shifts no later numbers."""
        self._trainer.validating = True
        self._loop.epoch_loop.val_loop.setup_data()
        self._trainer.training = True
        for loader in self._validation_loaders():
            if getattr(loader, "persistent_workers", False) and not _has_workers(loader):
                iter(loader)


def _has_workers(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) and loader._iterator is not None
