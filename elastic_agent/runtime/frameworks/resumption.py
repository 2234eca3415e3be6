"""The logic that all adapters share: choosing the state to resume from, and taking snapshots."""

import math
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints.differences import refuse_to_reset
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError
from elastic_agent.runtime.frameworks.framework_checkpoints import (
    Asked,
    Checkpoints,
    Listing,
    agree_on_newest,
    conflict_with_folder,
    is_remote,
    is_same,
    newest,
)
from elastic_agent.runtime.frameworks.kept_steps import KeptSteps
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.snapshot_server.client import AgentAttachment
from elastic_agent.runtime.state import generators
from elastic_agent.runtime.state.deferred import DeferredState
from elastic_agent.runtime.state.disk_access import LISTING_WAIT, DiskAccess
from elastic_agent.runtime.state.loading import load
from elastic_agent.runtime.state.originals import Originals
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.planned_stop import PlannedStop
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.threads import in_thread

# The subfolder in which a planned stop saves. `push_to_hub` skips names that start with "_".
FOLDER = "_resilient"

OTHER_BATCHES = (
    "the data loader gave other batches than before the restart when it read the epoch again. Seed "
    "its random generators, or give it state_dict() and load_state_dict()"
)

# The snapshots' share of `overhead`. The rest pays for tracking the data loader at every step.
_SNAPSHOTS_SHARE = 0.75

_trainings: Counter[str] = Counter()  # of this process, by folder


def count_training(folder: str) -> int:
    """Count a new training in `folder`, and return its number in this process, from 1."""
    _trainings[key := os.path.abspath(folder)] += 1
    return _trainings[key]


def refuse_a_second_training(folder: str) -> None:
    """Raise, because after a restart the first training would load the second's checkpoints."""
    if count_training(folder) > 1:
        raise MismatchError(
            f"this script has already trained in {folder}. Give each training a folder of its own."
        )


class Resumption:
    """Resumes and snapshots one training. All ranks must create and call it at the same steps."""

    def __init__(
        self,
        folder: str | None,
        settings: Settings,
        checkpoints: Checkpoints,
        *,
        asked: Asked,
        models: Callable[[], Mapping[str, Any]],
        saves_in_a_stop: bool = True,
        label: str = "",
        before_listing: Callable[[], None] | None = None,
    ) -> None:
        """Find the state to resume from.

        Args:
            folder: The trainer's output folder, or None if we must not write there.
            settings: What was given to `prepare_trainer`.
            models: Returns the modules that are trained, by name, once the training has begun.
            label: A suffix that separates our files from another training's in the folder.
            before_listing: Runs on rank 0 before the checkpoints are listed, with a timeout.
        """
        self._checkpoints, self._reset, self._models = checkpoints, settings.reset, models
        self._ownership = Ownership(Path(folder).absolute(), label) if folder else None
        stopped = Path(folder or "", FOLDER + label).absolute()
        self._folder = stopped if folder and saves_in_a_stop else None
        overhead = settings.overhead and settings.overhead * _SNAPSHOTS_SHARE
        settings = replace(
            settings, checkpoint_dir=self._folder, save_every=sys.maxsize, keep=1, overhead=overhead
        )
        disk = DiskAccess()
        state = DeferredState(
            settings, saves_only_in_a_stop=True, ownership=self._ownership, disk=disk
        )
        self._state: DeferredState | None = state
        self._rank, self.hyperparameters = state.collectives.rank, state.hyperparameters
        if before_listing and self._rank == 0:
            disk.attempt(before_listing, "the trainer's checkpoints")
        named = asked if isinstance(asked, str) else None
        asked = os.path.abspath(named) if named and not is_remote(named) else asked
        if self._ownership and asked is not None:
            check = partial(conflict_with_folder, asked, checkpoints, self._ownership, stopped)
            if self._rank == 0:
                state.collectives.put("objection", disk.attempt(check, folder) or "")
            if refusal := state.collectives.get("objection"):
                raise MismatchError(refusal)
        state.roll_back(Listing(checkpoints))
        best, error = agree_on_newest(
            checkpoints, named, state.collectives, self._ownership, disk, state.latest_step
        )
        found = state.find(_read_resized, best, error, asked)
        self.step = found.restored.step
        if self.step:
            worker_handle().has_resumed = True
        chosen = found.framework_checkpoint
        self.path = chosen.path if chosen else None  # for the framework to load
        self.tensors: Mapping[str, torch.Tensor] = found.resized or found.tensors  # for `load`
        self._has_own_generators = not found.resized
        self._generators: dict[str, Any] | None = None
        self._committed, self._must_snapshot = -1, False
        self._kept: KeptSteps | None = None  # on rank 0, once the checks have begun
        self._is_checking = False
        if chosen and chosen.lacks:
            self.report_inexact(f"{self.path} lacks {chosen.lacks}", on_every_rank=True)
        if named and (self.tensors or (self.path and not is_same(self.path, named))):
            self.say(f"the script asks for {named}, but resumes from the newest complete state.")
        if not state.attachment.is_the_agents:  # No snapshot would outlive this process.
            self._end_snapshots()

    def load(self, objects: Mapping[str, Any]) -> None:
        """Load `tensors` into `objects`. The random generators are restored by `end_loading`.

        Call this again to undo any changes that hooks have since made to the objects.
        """
        with generators.preserved():
            load(objects, Originals({}), self.step, self.tensors, is_shared=True)
            self._generators = generators.get_states() if self._has_own_generators else None

    def end_loading(self) -> None:
        """Restore the generators. Call this at the snapshot point, as frameworks draw before it."""
        self.tensors = {}
        if self._generators:
            generators.set_states(self._generators)
            self._generators = None
            if self._state:
                self._state.note_loaded()

    def begin_checks(self) -> None:
        """Call this when the state is loaded, if the first step comes before the first commit."""
        if self._state and not self._is_checking:
            self._is_checking = True
            self._state.watch(self._models())
            if self._rank == 0:
                report = partial(self._state.attachment.snapshot_server.report, "kept", "trainer")
                self._kept = KeptSteps(Listing(self._checkpoints), report)

    def end_step(self, step: int) -> None:
        """Call this before an evaluation, whose error would otherwise hide a bad step."""
        if self._state and self._is_checking:
            self._state.end_step(step)

    def commit(self, step: int, objects: Callable[[], Mapping[str, Any]]) -> None:
        """Call this before each step. Only the first call for a step counts."""
        if step <= self._committed or not self._state:
            return
        self.begin_checks()
        self._committed = step
        if self._state.is_due(step) or self._must_snapshot:
            self._state.take(step, objects())
            self._must_snapshot = False

    def before_own_save(self, step: int) -> None:
        """Halt unless the state is good, as the trainer would push a good checkpoint out."""
        if self._state and self._is_checking:
            self._state.before_own_save(step)

    def skips(self, step: int) -> bool:
        return self._state is not None and self._state.skips(step)

    def is_finite(self) -> bool:
        """Check this rank's weights alone, for a save that the other ranks may not join."""
        return not (self._state and self._is_checking) or self._state.is_finite()

    def note_own_save(self, step: int | None) -> None:
        """After the trainer's save, force a snapshot, so that a restart need not read the disk.

        `step` is None if training could not resume from the checkpoint.
        """
        self._must_snapshot = True
        if self._kept:
            self._kept.note_save(step)

    def commit_the_end(self, step: int, objects: Callable[[], Mapping[str, Any]]) -> None:
        """Take a last snapshot, so that a fault in the rest of the script repeats no step."""
        self._must_snapshot = True
        self.commit(step, objects)

    def report_inexact(self, reason: str, *, on_every_rank: bool = False) -> None:
        """Warn that the resume is not exact, and tell the agent."""
        if on_every_rank and self._rank:
            return
        text = f"{reason}." if on_every_rank else f"on rank {self._rank}, {reason}."
        notice(f"warning: {text}")
        if self._state:
            self._state.report_inexact(text)

    def reset_data(self, saved_by: int) -> None:
        """Raise unless the script allows the loss of the data position of `saved_by` ranks."""
        refuse_to_reset(saved_by, ["data"], self._reset)

    def disable_snapshots(self, unsupported: str) -> PlannedStop | None:
        """Return the planned stop, if any can come, in which the trainer must save by itself."""
        if not (state := self._state):
            return None
        stop = None
        if self._ownership and isinstance(state.attachment, AgentAttachment):
            stop = PlannedStop(state.attachment.listen(), state.collectives, lambda: math.inf)
        if self._rank == 0:  # Without the checks, a rollback could not skip any steps.
            for saver in ("State", "trainer"):  # An earlier training may have listed its own.
                state.attachment.snapshot_server.report("kept", saver, [])
        self._end_snapshots()
        self.say(
            f"warning: no snapshots are taken with {unsupported}, so a fault loses the steps since "
            "the trainer's last checkpoint."
        )
        return stop

    def _end_snapshots(self) -> None:
        """The last snapshot stays in the agents' memory."""
        if self._kept:
            self._kept.close()
        if self._state:
            self._state.close()
            self._state = None

    def finish(self) -> None:
        """Call this when the training is done."""
        self._end_snapshots()
        if self._folder and self._rank == 0:
            remove = partial(_remove_if_superseded, self._folder, self._checkpoints)
            futures.wait([in_thread(remove)], LISTING_WAIT)  # If that fails, the folder stays.
        if self._ownership:
            self._ownership.release()

    def say(self, text: str) -> None:
        if self._rank == 0:
            notice(text)


def _remove_if_superseded(folder: Path, checkpoints: Checkpoints) -> None:
    """Delete a planned stop's save, unless it is still the newest state on the disk."""
    if saved := Folder(folder).checkpoints():
        own = newest(checkpoints, None)
        if own is None or own.lacks or own.step < saved[0].step:
            return
    shutil.rmtree(folder)


def _read_resized(checkpoint: Checkpoint, step: int) -> dict[str, torch.Tensor]:
    """Read a save of another world size. As in the frameworks, every rank gets rank 0's state."""
    part = checkpoint.part(0)
    if any(entry.whole for entry in part.entries.values()):
        raise MismatchError(
            f"{checkpoint.folder} has the shards of {checkpoint.size} ranks. Run that many until "
            "the trainer has saved, or delete it to go back to the trainer's last checkpoint."
        )
    return part.read_all()
