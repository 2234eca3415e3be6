"""Carries out an operator's rollback in the checkpoint folder, before the state is restored."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fsspec.core import url_to_fs

from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.run import round_number, run_id
from elastic_agent.runtime.state.ownership import Ownership


class TrainersCheckpoints(Protocol):
    """The checkpoints that a framework saves in its own format."""

    def steps(self) -> Sequence[tuple[int, str]]:
        """Return the step and the path of each."""

    def saved_by(self, path: str) -> str | None:
        """Return the run that saved a checkpoint, or "". Return None if it cannot be restored."""


def set_newer_aside(
    step: int, folder: Folder | None, trainers: TrainersCheckpoints | None, owner: Ownership | None
) -> str:
    """Make `step` the newest checkpoint. If it is gone, change nothing, and return the reason."""
    ours, theirs = folder.checkpoints() if folder else [], trainers.steps() if trainers else []
    runs = [one.run for one in ours if one.step == step and files.looks_whole(one.path)]
    found = (trainers.saved_by(path) for number, path in theirs if trainers and number == step)
    if (run := next((one for one in (*runs, *found) if one is not None), None)) is None:
        return f"the checkpoint of step {step} has been deleted since, or is incomplete"
    if owner and run:
        owner.continue_from(run)
    name = f"_set-aside-{run_id()}-round-{round_number()}"
    for one in ours:
        if one.step > step:
            _move(str(one.path), str(Path(owner.folder if owner else one.path.parent, name)))
    for number, path in theirs:
        if number > step:
            _move(path, f"{os.path.dirname(path)}/{name}")
    return ""


def _move(path: str, folder: str) -> None:
    filesystem, _ = url_to_fs(path)
    filesystem.makedirs(folder, exist_ok=True)
    filesystem.mv(path, f"{folder}/{os.path.basename(path)}", recursive=True)
