"""Chooses which checkpoint to resume from, among those in a framework's own format."""

import contextlib
import math
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints.access import ABSENT, exists, is_damage
from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.checkpoints.structure import unpickle_inertly
from elastic_agent.runtime.errors import last_line
from elastic_agent.runtime.state import StateLostError
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.sources import FrameworkCheckpoint
from elastic_agent.runtime.store_collectives import StoreCollectives

OUR_KEY = "torchrun_resilient"  # the key of our extra state in a framework's checkpoint
OPTIMIZER_STATE = "the optimizer's state"  # a value of `FrameworkCheckpoint.lacks`

# What a script asks to resume from: a path, False for a fresh start, or None for the newest.
Asked = str | bool | None


class OnlyWeightsError(Exception):
    """The checkpoint is intact, but was saved with weights only, so training cannot resume."""


class UnusableError(ValueError):
    """The trainer's checkpoints are readable, but training cannot resume from any of them."""


class Checkpoints(Protocol):
    """A trainer's checkpoints. Only rank 0 reads them. The methods must raise on I/O errors."""

    def paths(self) -> Sequence[str]:
        """Return the paths, newest first."""

    def examine(self, path: str) -> FrameworkCheckpoint:
        """Describe a checkpoint, or raise `OnlyWeightsError` or an error that `is_damage` knows."""

    def step(self, path: str) -> int:
        """Return a checkpoint's step at little cost. This may raise as `examine` does."""


@dataclass(frozen=True)
class Listing:
    """Gives a trainer's checkpoints to a rollback."""

    checkpoints: Checkpoints

    def steps(self) -> list[tuple[int, str]]:
        found = []
        for path in self.checkpoints.paths():
            with ignoring_unusable():
                found.append((self.checkpoints.step(path), path))
        return found

    def saved_by(self, path: str) -> str | None:
        with ignoring_unusable():
            found = self.checkpoints.examine(path)
            return None if found.lacks else found.run
        return None


def rules_out_checkpoint(error: Exception) -> bool:
    """Whether an error of `examine` is the checkpoint's own fault, and not a failure to read it."""
    return isinstance(error, OnlyWeightsError) or is_damage(error)


@contextlib.contextmanager
def ignoring_unusable() -> Iterator[None]:
    """Suppress an error that is the checkpoint's own fault. A failure to read it is raised."""
    try:
        yield
    except Exception as error:
        if not rules_out_checkpoint(error):
            raise


def agree_on_newest(
    checkpoints: Checkpoints,
    named: str | None,
    collectives: StoreCollectives,
    ownership: Ownership | None,
    disk: DiskAccess,
    latest_step: float = math.inf,
) -> tuple[FrameworkCheckpoint | None, Exception | None]:
    """Return rank 0's choice on every rank, or the error that forbids a start from step 0.

    A checkpoint after `latest_step` is chosen only if there is no earlier one.
    """

    def choose() -> tuple[FrameworkCheckpoint | None, str]:
        if latest_step < math.inf:
            paths = [path for step, path in Listing(checkpoints).steps() if step <= latest_step]
            usable = (one for one in _intact(checkpoints, paths, []) if not one.lacks)
            if older := next((one for one in usable if _is_for_this_run(one, ownership)), None):
                return older, ""
        try:
            return newest(checkpoints, named, ownership), ""
        except UnusableError as error:
            return None, str(error)

    if collectives.rank == 0:
        collectives.put("newest", disk.attempt(choose, "the trainer's checkpoints") or (None, ""))
    fields, problem = collectives.get("newest")
    if fields:
        found = FrameworkCheckpoint(*fields)
        path = found.path
        view = {"sees": is_remote(path) or bool(disk.attempt(lambda: exists(path), path))}
        if (count := collectives.counts("sees newest", view)["sees"]) == collectives.size:
            return found, None
        problem = (
            f"only {count} of {collectives.size} ranks can see {path}. "
            "Keep them in a folder that every node can reach"
        )
    if not problem:
        return None, None
    text = f"the trainer's checkpoints cannot be used: {problem.rstrip('.')}."
    if collectives.rank == 0:
        notice(f"warning: {text}")
    return None, StateLostError(text)


def newest(
    checkpoints: Checkpoints, named: str | None, ownership: Ownership | None = None
) -> FrameworkCheckpoint | None:
    """Return the newest usable checkpoint. `named` is the script's choice, maybe another job's."""
    paths = checkpoints.paths()
    torn: list[str] = []
    whole = (one for one in _intact(checkpoints, paths, torn) if _is_for_this_run(one, ownership))
    found = next(whole, None)
    # If the previous checkpoint is complete, then a fault interrupted the newest save.
    if found and found.lacks and (before := next(whole, None)) and not before.lacks:
        notice(f"warning: {found.path} lacks {found.lacks}, and is skipped.")
        found = before
    if found and found.lacks == OPTIMIZER_STATE and not (named and is_same(found.path, named)):
        raise UnusableError(
            f"{found.path} lacks {found.lacks}. To resume without that, name the checkpoint in "
            "resume_from_checkpoint. To start from step 0, give another folder"
        )
    if named is None or any(is_same(path, named) for path in paths):
        if torn and not found:
            raise UnusableError(
                "none is complete, as the warnings above say. To start from step 0, delete "
                f"{torn[0]}" + (f" and the {len(torn) - 1} before it" if torn[1:] else "")
            )
        return found
    try:
        start = checkpoints.examine(named)
    except Exception as error:
        if not rules_out_checkpoint(error):
            raise
        if found:  # The trainer has probably deleted `named` as an old checkpoint.
            return found
        raise UnusableError(f"the script asks for {named}: {last_line(error)}") from None
    return found if found and found.step >= start.step else start


def conflict_with_folder(
    asked: Asked, checkpoints: Checkpoints, ownership: Ownership, stopped: Path
) -> str:
    """Return an error message if the script's request conflicts with the folder's earlier training.

    Following such a request would mix two trainings in one folder, and a restart could not tell
    them apart. `stopped` is the folder in which a planned stop saves.
    """
    launches = ownership.launches
    if asked is None or ownership.own_launch or (launches and launches[-1]["asked"] == asked):
        return ""
    paths = checkpoints.paths()
    if not (paths or Folder(stopped).has_checkpoints()):
        return ""
    is_inside = isinstance(asked, str) and any(is_same(path, asked) for path in paths)
    if isinstance(asked, str) and is_inside and _means_the_newest(asked, checkpoints):
        return ""
    # Older releases did not record the request, so this launch may be the same command.
    if not (launches or is_inside) and (asked or exists(stopped)):
        return ""
    wish = f"to resume from {asked}" if asked else "not to resume"
    return (
        f"the script asks {wish}, but {ownership.folder} has a training that was launched "
        "differently. To do as asked, give another folder. To continue that training, leave "
        "resume_from_checkpoint or ckpt_path out."
    )


def _means_the_newest(path: str, checkpoints: Checkpoints) -> bool:
    """Whether `path` is the script's own guess at its last checkpoint, which may be damaged."""
    if is_same(path, checkpoints.paths()[0]) or os.path.basename(path).startswith("last"):
        return True
    with ignoring_unusable():
        found = newest(checkpoints, None)
        return found is not None and checkpoints.examine(path).step >= found.step
    return True


def read_inertly(file: IO[bytes]) -> Any:
    """Read what `torch.save` has written, without its tensors and without running its code."""
    with zipfile.ZipFile(file) as archive:
        [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return unpickle_inertly(archive.read(name), lambda _: None)


def file_type(filesystem: Any, path: str) -> str:
    """Return "file" or "directory" as fsspec does, or "" if there is nothing at `path`."""
    try:
        return str(filesystem.info(path)["type"])
    except ABSENT:
        return ""


def names_at(filesystem: Any, folder: str) -> list[str]:
    """List a folder of an fsspec file system. Return no names if there is no such folder."""
    if file_type(filesystem, folder) != "directory":
        return []
    return [os.path.basename(path) for path in filesystem.ls(folder, detail=False)]


def is_same(path: str, other: str) -> bool:
    return os.path.abspath(path) == os.path.abspath(other)


def is_remote(path: str) -> bool:
    return "://" in path


def _is_for_this_run(checkpoint: FrameworkCheckpoint, ownership: Ownership | None) -> bool:
    """Reject checkpoints of other runs and of rolled-back steps. A missing run id is accepted."""
    if ownership is None:
        return True
    if checkpoint.run and not ownership.accepts(checkpoint.run):
        notice(f"warning: {checkpoint.path} is from another run, and is skipped.")
        return False
    return not ownership.is_undone(checkpoint.step, checkpoint.run)


def _intact(
    checkpoints: Checkpoints, paths: Sequence[str], torn: list[str]
) -> Iterator[FrameworkCheckpoint]:
    for path in paths:
        try:
            yield checkpoints.examine(path)
        except OnlyWeightsError:
            notice(f"warning: {path} has only weights, and is skipped.")
        except Exception as error:
            if not is_damage(error):
                raise
            torn.append(path)
            notice(f"warning: {path} is incomplete, and is skipped: {last_line(error)}")
