"""A state whose objects are a framework's. The probe takes a thread in here to wait for peers."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from elastic_agent.runtime.heartbeat import heartbeat
from elastic_agent.runtime.state import data_loaders
from elastic_agent.runtime.state.devices import own_gpu
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.state.sources import Found, FrameworkCheckpoint, ReadResized, Restored
from elastic_agent.runtime.state.state import State


class Value:
    """State that a framework has gathered itself, as an object that a snapshot can take."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, value: Any) -> None:
        self.value = value


class DeferredState(State):
    """In place of `restore` and `commit` it has `find`, `is_due` and `take`.

    A framework must know the step before it makes its objects, so `find` loads nothing. And it may
    take time to gather them, so they are handed over only when a snapshot is due.
    """

    _takes_a_last_snapshot = False  # The objects are not at hand then, so the last one is saved.
    _advice_if_inexact = "Add to the state that is saved: {}."

    def __init__(
        self,
        settings: Settings,
        *,
        saves_only_in_a_stop: bool = False,
        ownership: Ownership | None = None,
        disk: DiskAccess | None = None,
    ) -> None:
        """Every rank must make one at the same time.

        A trainer gives the `ownership` of its own folder, and releases that itself. It looks
        for its own checkpoints through the same `disk`, so that all waits share one limit.
        """
        super().__init__(**vars(settings))
        self._saves_only_in_a_stop = saves_only_in_a_stop
        self.ownership = self._ownership = ownership or self._ownership
        self.disk = self._disk = disk or self._disk
        self._take_the_buffers()
        self._gpu = own_gpu(())
        with self._working():
            self.attachment, self.collectives = self._connect()
        self.hyperparameters = self._hyperparameters
        self._restored, self._packer = Restored(), Packer({})
        self._objects: dict[str, Any] = {}  # only while a snapshot is taken
        self._asked, self._asked_at = -1, 0.0  # the last step given to `is_due`, and the time
        self._taken = -1

    def find(
        self,
        read_resized: ReadResized,
        framework_checkpoint: FrameworkCheckpoint | None = None,
        unreadable: Exception | None = None,
        asked: str | bool | None = None,
    ) -> Found:
        with self._working():
            sources = self._sources(unreadable)
            found = sources.find(read_resized, framework_checkpoint)
        sources.report(found, asked)
        self._restored = found.restored
        if found.restored.source:
            data_loaders.resume_without_drawing(())
        self._make_checker({}, found.restored)
        return found

    def note_loaded(self) -> None:
        """Call this when the state and the random generators are in place for the next step."""
        if self._checker:
            with self._working():
                self._checker.begin_repeated_step()

    def report_inexact(self, difference: str) -> None:
        """Call this on any rank that knows that some of the state could not be restored."""
        if self._checker:
            self._checker.report_inexact(difference)

    def is_due(self, step: int) -> bool:
        """Call this at every step, with the one to run next. If it is true, `take` must follow."""
        with self._refusals.counted():
            if self._attachment is None:
                raise RuntimeError(
                    "these snapshots are closed, by close() or by another's restore."
                )
            last = max(self._asked, self._restored.step)
            if step < last or step == self._asked:
                raise ValueError(f"step {step!r} follows step {last}. Give the step to run next.")
        heartbeat()
        with self._working():
            if self._checker:
                self._checker.at_commit(step)
            is_due = self._begin_commit(step)
        self._asked, self._asked_at = step, time.perf_counter()
        return is_due

    def take(self, step: int, objects: Mapping[str, Any]) -> None:
        """Take a snapshot of `step`. If none was due, this waits until the last is complete."""
        if step != self._asked:
            self.is_due(step)
        if step == self._restored.step and self._restored.version:
            return  # The objects have been loaded from this step's snapshot.
        self._objects.update(objects)
        self._packer.hyperparameters = self.hyperparameters.record
        try:
            with self._working():
                if step == self._taken:
                    self._refuse_another_state(step)
                elif self._committer:
                    spent = time.perf_counter() - self._asked_at
                    self._committer.end_commit(step, takes_a_snapshot=True, spent=spent)
                else:
                    self._start(self._objects, replace(self._restored, step=step))
        finally:
            self._objects.clear()
        self._taken = step

    def _refuse_another_state(self, step: int) -> None:
        """A fault between two saves of one step would leave a snapshot with half of the state."""
        if self._committer and not self._committer.is_as_in_last_snapshot():
            raise ValueError(
                f"step {step} has been saved already, with other keys or values, and a step has "
                "only one snapshot. Put all of the state into one save, as in "
                'dcp.save({"model": ..., "optimizer": ...}), and give each later save its own step.'
            )

    def _close(self) -> None:
        if self._saves_only_in_a_stop:
            with self._working():
                self._wait_for_the_others()
            self._release()
        else:
            super()._close()

    def _leave_the_folder(self) -> None:
        if not self._saves_only_in_a_stop:
            super()._leave_the_folder()

    def _begin_commit(self, step: int) -> bool:
        if not self._committer:
            if self.attachment.is_the_agents and not self._restored.version:
                return True  # The committer starts with a snapshot, as memory has none yet.
            self._start(self._objects, self._restored)
        assert self._committer
        if step == self._restored.step:
            return False
        if self._committer.begin_commit(step):
            return True
        self._committer.end_commit(step, takes_a_snapshot=False)
        return False
