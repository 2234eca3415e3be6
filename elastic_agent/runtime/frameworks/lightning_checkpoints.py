"""Finds a Lightning trainer's checkpoints, and reads their steps without running their code."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from elastic_agent.runtime.checkpoints import json_lines
from elastic_agent.runtime.checkpoints.access import retrying
from elastic_agent.runtime.frameworks.framework_checkpoints import (
    OUR_KEY,
    OnlyWeightsError,
    file_type,
    ignoring_unusable,
    is_remote,
    names_at,
    read_inertly,
)
from elastic_agent.runtime.state.sources import FrameworkCheckpoint

LIST = "_resilient{}_checkpoints.jsonl"


class LightningCheckpoints:
    """The checkpoints in the script's folders, and those that we saw the trainer save elsewhere.

    Without a `dirpath`, each start saves in a new `version_N`, beside those of other scripts, so
    such paths are recorded in a file in `home`. Each checkpoint carries its training's `label`.
    """

    def __init__(
        self,
        folders: list[str],
        home: str | None,
        suffix: str,
        filesystem_of: Callable[[str], Any],
        label: str,
    ) -> None:
        self._given = [path if is_remote(path) else Path(path).absolute() for path in folders]
        self._list = Path(home, LIST.format(label)).absolute() if home else None
        self._suffix, self._filesystem_of, self._label = suffix, filesystem_of, label

    @cached_property
    def _folders(self) -> list[str]:
        """The folders' real paths. They are resolved lazily, because that can block on the disk."""
        return [_absolute(str(folder)) for folder in self._given]

    def note(self, path: str) -> None:
        """Record a path outside the known folders. Call this before the trainer saves there."""
        path = _absolute(path)
        is_elsewhere = os.path.dirname(path) not in self._folders
        if self._list and is_elsewhere and not self.has_noted(path):
            retrying(partial(json_lines.append, self._list, path))

    def has_noted(self, path: str) -> bool:
        return _absolute(path) in retrying(self._noted)

    def paths(self) -> list[str]:
        paths = {path for folder in self._folders for path in self._files_in(folder)}
        paths |= {path for path in self._noted() if file_type(self._filesystem_of(path), path)}
        return sorted(filter(self._has_our_label, paths), key=self._order, reverse=True)

    def step(self, path: str) -> int:
        return int(self._read(path)["global_step"])

    def examine(self, path: str) -> FrameworkCheckpoint:
        saved = self._read(path)
        is_sharded = self._is_sharded(path)
        if ("lr_schedulers" if is_sharded else "optimizer_states") not in saved:
            raise OnlyWeightsError("it has only weights, from which Lightning cannot resume")
        ours = saved.get(OUR_KEY, {})
        lacks = "the gradients that were being accumulated" if ours.get("is_accumulating") else ""
        return FrameworkCheckpoint(saved["global_step"], path, lacks, ours.get("run", ""))

    def _read(self, path: str) -> Any:
        # A sharded checkpoint is a folder, in which this file is written last.
        name = f"{path}/meta.pt" if self._is_sharded(path) else path
        with self._filesystem_of(path).open(name) as file:
            return read_inertly(file)

    def _is_sharded(self, path: str) -> bool:
        return file_type(self._filesystem_of(path), path) == "directory"

    def _has_our_label(self, path: str) -> bool:
        """An unlabelled or damaged checkpoint counts as one of the folder's first training."""
        with ignoring_unusable():
            return bool(self._read(path)[OUR_KEY]["label"] == self._label)
        return not self._label

    def _noted(self) -> list[str]:
        return json_lines.read(self._list) if self._list else []

    def _files_in(self, folder: str) -> list[str]:
        names = names_at(self._filesystem_of(folder), folder)
        return [f"{folder}/{name}" for name in names if name.endswith(self._suffix)]

    def _order(self, path: str) -> tuple[float, str]:
        """Sort by step. An unusable file sorts as the newest, so that `newest` warns about it."""
        with ignoring_unusable():
            return self.examine(path).step, path
        return float("inf"), path


def _absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)
