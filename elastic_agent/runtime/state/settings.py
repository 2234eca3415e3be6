"""The arguments of `State`, which `recoverable` and the frameworks' entry points share."""

import operator
import os
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import SupportsIndex

from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.state.hyperparameters import Choice

CheckpointDir = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Settings:
    checkpoint_dir: CheckpointDir
    save_every: int
    keep: int
    overhead: float | None
    hyperparameters: Choice = None
    reset: Collection[str] = ()
    keep_every: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.checkpoint_dir, str | os.PathLike | None):
            raise TypeError(f"checkpoint_dir is {self.checkpoint_dir!r}. Give a folder's path.")
        if not isinstance(self.save_every, Integral) or self.save_every < 1:
            raise ValueError(
                f"save_every is {self.save_every!r}. Give a number of steps, 1 or more."
            )
        if not isinstance(self.keep, Integral) or self.keep < 1:
            raise ValueError(f"keep is {self.keep!r}. Give a number of checkpoints, 1 or more.")
        every = self.keep_every
        if every is not None and (not isinstance(every, Integral) or every < 1):
            raise ValueError(
                f"keep_every is {every!r}. Give a number of steps, 1 or more, or None."
            )
        if self.overhead is not None and not (
            isinstance(self.overhead, Real) and 0 < float(self.overhead) <= 1
        ):
            raise ValueError(
                f"overhead is {self.overhead!r}. Give the largest share of the time that snapshots "
                "may take, such as 0.02 for 2%, or None for a snapshot at every commit."
            )
        if self.hyperparameters not in (None, "new", "saved"):
            raise ValueError(
                f'hyperparameters is {self.hyperparameters!r}. Give "new", "saved" or None.'
            )
        if not isinstance(self.reset, list | tuple | set):
            raise TypeError(f'reset is {self.reset!r}. Give a list of names, such as ["loader"].')
        # Convert NumPy's integers, which JSON cannot encode.
        vars(self).update(save_every=int(self.save_every), keep=int(self.keep))
        vars(self).update(keep_every=every and int(every))

    @property
    def folder(self) -> Folder | None:
        return None if self.checkpoint_dir is None else Folder(self.checkpoint_dir)


def as_step(step: SupportsIndex) -> int:
    """Accept any kind of integer, such as NumPy's or a tensor's."""
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(
            f"the step is {step!r}. Give an integer: the number of completed steps."
        ) from None
