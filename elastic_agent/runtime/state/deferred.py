"""Snapshots of a framework's objects. The probe counts a thread in here as waiting for peers."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from elastic_agent.runtime.heartbeat import heartbeat
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.state.sources import Found, FrameworkCheckpoint, ReadResized, Restored
from elastic_agent.runtime.state.state import Engine


class Value:
    """Wraps state that a framework has gathered itself, so that a snapshot can take it."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, value: Any) -> None:
        self.value = value


class DeferredState:
    """A `State` for frameworks, with `find`, `is_due` and `take` for `restore` and `commit`.

    A framework must know the step before it makes its objects, so `find` loads nothing. Gathering
    the objects may take time, so they are handed over only when a snapshot is due.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        saves_only_in_a_stop: bool = False,
        ownership: Ownership | None = None,
        disk: DiskAccess | None = None,
    ) -> None:
        """All ranks must construct this at the same time.

        A trainer passes the `ownership` of its own folder, and releases it itself. It looks for
        its own checkpoints through the same `disk`, so that all waits share one limit.
        """
        self._engine = engine = Engine(
            settings,
            is_deferred=True,
            saves_only_in_a_stop=saves_only_in_a_stop,
            ownership=ownership,
            disk=disk,
        )
        self._sources = engine.open({})
        self.attachment, self.collectives = self._sources.attachment, self._sources.collectives
        self.ownership, self.disk, self.close = engine.ownership, engine.disk, engine.close
        self.hyperparameters = engine.hyperparameters
        self.roll_back = self._sources.roll_back
        self._restored, self._packer = Restored(), Packer({})
        self._objects: dict[str, Any] = {}  # filled only while a snapshot is taken
        self._asked, self._asked_at = -1, 0.0  # the last step given to `is_due`, and the time
        self._taken = -1  # the last step given to `take`

    @property
    def latest_step(self) -> float:
        """The newest step that this round is to restore, if there is one that old."""
        return self._sources.latest_step

    def find(
        self,
        read_resized: ReadResized,
        framework_checkpoint: FrameworkCheckpoint | None = None,
        unreadable: Exception | None = None,
        asked: str | bool | None = None,
    ) -> Found:
        with self._engine.working():
            found = self._sources.find(read_resized, framework_checkpoint, unreadable)
        self._sources.report(found, asked)
        self._restored = found.restored
        self._engine.note_restored({}, found.restored, self._sources)
        return found

    def watch(self, objects: Mapping[str, Any]) -> None:
        """Begin to check the steps, once any state is loaded. Optimizers are found as they step."""
        if steps := self._engine.steps:
            with self._engine.working():
                steps.watch(objects)

    def end_step(self, step: int) -> None:
        """Check a step ahead of `is_due`. This may halt. All ranks must call it."""
        if steps := self._engine.steps:
            with self._engine.working():
                steps.end_step(step)

    def skips(self, step: int) -> bool:
        """Whether the update of `step` is left out."""
        return self._engine.steps is not None and self._engine.steps.skips(step)

    def is_finite(self) -> bool:
        """Whether this rank's weights may be saved. This waits for no other rank."""
        with self._engine.working():
            return not self._engine.steps or self._engine.steps.is_finite()

    def before_own_save(self, step: int) -> None:
        """Halt unless the state is good. All ranks call this before the framework saves."""
        if steps := self._engine.steps:
            with self._engine.working():
                steps.before_own_save(step)

    def note_loaded(self) -> None:
        """Call this when the state and the random generators are in place for the next step."""
        if checker := self._engine.checker:
            with self._engine.working():
                checker.begin_repeated_step()

    def report_inexact(self, difference: str) -> None:
        """Call this on any rank that knows that some of the state could not be restored."""
        if checker := self._engine.checker:
            checker.report_inexact(difference)

    def is_due(self, step: int) -> bool:
        """Call this after each step, with the number of steps done. If true, `take` must follow."""
        engine = self._engine
        with engine.refusals.counted():
            if engine.attachment is None:
                raise RuntimeError(
                    "these snapshots are closed, by close() or by another's restore."
                )
            last = max(self._asked, self._restored.step)
            if step < last or step == self._asked:
                raise ValueError(
                    f"step {step!r} follows step {last}. Give the number of completed steps."
                )
        heartbeat()
        with engine.working():
            engine.end_step(step)
            is_due = self._begin_commit(step)
        self._asked, self._asked_at = step, time.perf_counter()
        return is_due

    def take(self, step: int, objects: Mapping[str, Any]) -> None:
        """Take a snapshot of `step`. If none was due, first wait until the last is complete."""
        if step != self._asked:
            self.is_due(step)
        if step == self._restored.step and self._restored.version:
            return  # The objects have been loaded from this step's snapshot.
        self._objects.update(objects)
        self._packer.hyperparameters = self.hyperparameters.record
        engine, committer = self._engine, self._engine.committer
        try:
            with engine.working():
                if step == self._taken:
                    self._refuse_another_state(step)
                elif committer:
                    spent = time.perf_counter() - self._asked_at
                    committer.end_commit(step, takes_a_snapshot=True, spent=spent)
                else:
                    engine.start(self._objects, self._packer, replace(self._restored, step=step))
        finally:
            self._objects.clear()
        self._taken = step

    def _refuse_another_state(self, step: int) -> None:
        """A fault between two saves of one step would leave a snapshot with half of the state."""
        if (committer := self._engine.committer) and not committer.is_as_in_last_snapshot():
            raise ValueError(
                f"step {step} has been saved already, with other keys or values, and a step has "
                "only one snapshot. Put all of the state into one save, as in "
                'dcp.save({"model": ..., "optimizer": ...}), and give each later save its own step.'
            )

    def _begin_commit(self, step: int) -> bool:
        if not (committer := self._engine.committer):
            if self.attachment.is_the_agents and not self._restored.version:
                return True  # The committer starts with a snapshot, as memory has none yet.
            committer = self._engine.start(self._objects, self._packer, self._restored)
        if step == self._restored.step:
            return False
        if not (is_due := committer.begin_commit(step)):
            committer.end_commit(step, takes_a_snapshot=False)
        return is_due
