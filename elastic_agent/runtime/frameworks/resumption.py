"""What a prepared trainer does in any framework: it chooses among its checkpoints and ours."""

import math
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from elastic_agent.runtime.boot._resilient_trackers import RUN_VARIABLE
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError
from elastic_agent.runtime.frameworks.foreign import Checkpoints, agree_on_newest, is_same, newest
from elastic_agent.runtime.holder.client import AgentAttachment
from elastic_agent.runtime.notice import notice
from elastic_agent.runtime.state import generators
from elastic_agent.runtime.state.deferred import DeferredState
from elastic_agent.runtime.state.loading import load
from elastic_agent.runtime.state.originals import Originals
from elastic_agent.runtime.state.planned_stop import PlannedStop
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.state.sources import attempt

# Where a planned stop saves. Hugging Face's `push_to_hub` leaves out a name that begins so.
FOLDER = "_resilient"

OTHER_BATCHES = (
    "the data loader gave other batches than before the restart when it read the epoch again. Seed "
    "its random generators, or give it state_dict() and load_state_dict()"
)

# The rest of `overhead` is left for following the data loader, which costs a little at every step.
_SNAPSHOTS_SHARE = 0.75

_resumed: set[str] = set()  # the folders that a trainer of this process has used


def run_id() -> str:
    """Return "" under another launcher."""
    return os.environ.get(RUN_VARIABLE, "")


def is_this_run(saved_by: str | None) -> bool:
    """Whether state that the run `saved_by` has saved is restored by a restart of that run."""
    return bool(saved_by) and saved_by == run_id()


def is_first_in(folder: str, rank: int) -> bool:
    """A second training in one folder would take the first's last checkpoint for its own."""
    key = os.path.abspath(folder)
    if key not in _resumed:
        _resumed.add(key)
        return True
    if rank == 0:
        notice(
            f"warning: this script has already trained in {folder}, so this training is NOT "
            "PROTECTED. Give each one a trainer and a folder of its own."
        )
    return False


class Resumption:
    """One training's. Every rank must make one at the same time, and call it at the same steps."""

    def __init__(
        self,
        folder: str | None,
        overhead: float | None,
        checkpoints: Checkpoints,
        *,
        named: str | None,
    ) -> None:
        """Find the state to resume from.

        Args:
            folder: The trainer's own, unless no planned stop is to save there.
            named: The checkpoint that the script has asked for, which is taken if it is the newest.
        """
        self._folder = Path(folder, FOLDER).absolute() if folder else None
        self._checkpoints = checkpoints
        overhead = overhead and overhead * _SNAPSHOTS_SHARE
        settings = Settings(self._folder, save_every=sys.maxsize, keep=1, overhead=overhead)
        self._state: DeferredState | None = DeferredState(settings, saves_only_in_a_stop=True)
        self._rank = self._state.agreement.rank
        foreign, unreadable = agree_on_newest(checkpoints, named, self._state.agreement)
        found = self._state.find(_read_resized, foreign, unreadable)
        self.step = found.restored.step
        if self.step and (probe := sys.modules.get("_resilient_probe.trainers")):
            vars(probe)["has_resumed"] = True
        self.path = found.foreign.path if found.foreign else None  # for the framework to load
        self.tensors: Mapping[str, torch.Tensor] = found.resized or found.tensors  # for `load`
        self._has_own_generators = not found.resized
        self._generators: dict[str, Any] | None = None
        self._committed, self._is_behind_the_disk = -1, False
        if found.foreign and found.foreign.lacks:
            self.report_inexact(f"{self.path} lacks {found.foreign.lacks}", on_every_rank=True)
        if named and (self.tensors or (self.path and not is_same(self.path, named))):
            self.say(f"the script asks for {named}, but goes on from the newest whole state.")
        if not self._state.attachment.is_the_agents:  # No snapshot would outlive this process.
            self.end_snapshots()

    def load(self, things: Mapping[str, Any]) -> None:
        """Put `tensors` into the things. The random generators wait for `end_loading`.

        Call this again to undo what a hook has done to the things since.
        """
        with generators.preserved():
            load(things, Originals({}), self.step, self.tensors, is_shared=True)
            self._generators = generators.get_states() if self._has_own_generators else None

    def end_loading(self) -> None:
        """Call this where the snapshots are taken, as the framework draws numbers on the way."""
        self.tensors = {}
        if self._generators:
            generators.set_states(self._generators)
            self._generators = None
            if self._state:
                self._state.note_loaded()

    def commit(self, step: int, things: Callable[[], Mapping[str, Any]]) -> None:
        """Call this before each step. Only the first call for a step counts."""
        if step <= self._committed or not self._state:
            return
        self._committed = step
        if self._state.is_due(step) or self._is_behind_the_disk:
            self._state.take(step, things())
            self._is_behind_the_disk = False

    def note_own_save(self) -> None:
        """Have the next commit take a snapshot, so that a restart need not go to the disk."""
        self._is_behind_the_disk = True

    def commit_the_end(self, step: int, things: Callable[[], Mapping[str, Any]]) -> None:
        """Take a last snapshot, so that a fault in the rest of the script repeats no step."""
        self._is_behind_the_disk = True
        self.commit(step, things)

    def report_inexact(self, reason: str, *, on_every_rank: bool = False) -> None:
        """Say that the training does not go on as it would have, and tell the agent."""
        if on_every_rank and self._rank:
            return
        text = f"{reason}." if on_every_rank else f"on rank {self._rank}, {reason}."
        notice(f"warning: {text}")
        if self._state:
            self._state.report_inexact(text)

    def planned_stop(self) -> PlannedStop | None:
        """For a trainer that takes no snapshots, and saves in a planned stop by itself."""
        if not (self._state and isinstance(self._state.attachment, AgentAttachment)):
            return None
        return PlannedStop(self._state.attachment.listen(), self._state.agreement, lambda: math.inf)

    def end_snapshots(self, why: str = "") -> None:
        """The last one stays in the agents' memory."""
        if not self._state:
            return
        self._state.close()
        self._state = None
        if why:
            self.say(
                f"warning: no snapshots are taken with {why}, so a fault loses the steps since "
                "the trainer's last checkpoint."
            )

    def finish(self) -> None:
        """Call this when the training is done."""
        self.end_snapshots()
        if self._folder and self._rank == 0:
            attempt(partial(_remove_if_superseded, self._folder, self._checkpoints))

    def say(self, text: str) -> None:
        if self._rank == 0:
            notice(text)


def _remove_if_superseded(folder: Path, checkpoints: Checkpoints) -> None:
    """A planned stop's save is kept for as long as it is the newest state on the disk."""
    if steps := Folder(folder).steps():
        own = newest(checkpoints, None)
        if own is None or own.lacks or own.step < steps[0]:
            return
    shutil.rmtree(folder)


def _read_resized(checkpoint: Checkpoint, step: int) -> dict[str, torch.Tensor]:
    """As in the frameworks' own checkpoints, every rank gets what rank 0 had."""
    part = checkpoint.part(0)
    if any(entry.whole for entry in part.entries.values()):
        raise MismatchError(
            f"{checkpoint.folder} has the shards of {checkpoint.size} ranks. Run that many until "
            "the trainer has saved, or delete it to go back to the trainer's last checkpoint."
        )
    return part.read_all()
