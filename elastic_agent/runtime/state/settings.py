"""The arguments of `State` and of `recoverable`."""

import os
from dataclasses import dataclass

from elastic_agent.runtime.checkpoints.folder import Folder

CheckpointDir = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Settings:
    checkpoint_dir: CheckpointDir
    save_every: int
    keep: int
    overhead: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoint_dir, str | os.PathLike | None):
            raise TypeError(f"checkpoint_dir is {self.checkpoint_dir!r}. Give a folder's path.")
        if not isinstance(self.save_every, int) or self.save_every < 1:
            raise ValueError(
                f"save_every is {self.save_every!r}. Give a number of steps, 1 or more."
            )
        if not isinstance(self.keep, int) or self.keep < 1:
            raise ValueError(f"keep is {self.keep!r}. Give a number of checkpoints, 1 or more.")
        check_overhead(self.overhead)

    @property
    def folder(self) -> Folder | None:
        return None if self.checkpoint_dir is None else Folder(self.checkpoint_dir)


def check_overhead(overhead: float | None) -> None:
    if overhead is not None and not (isinstance(overhead, int | float) and 0 < overhead <= 1):
        raise ValueError(
            f"overhead is {overhead!r}. Give the share of the time that snapshots may take, "
            "such as 0.02 for 2%, or None for a snapshot at every commit."
        )
