"""Finds a Lightning trainer's checkpoints, and reads their steps without running their code."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elastic_agent.runtime.checkpoints import json_lines
from elastic_agent.runtime.frameworks.foreign import (
    OUR_KEY,
    OnlyWeightsError,
    is_remote,
    read_inertly,
)
from elastic_agent.runtime.state.sources import Foreign

LIST = "_resilient{}_checkpoints.jsonl"


class LightningCheckpoints:
    """Those in the folders that the script has named, and all others that we have seen it save.

    Without a `dirpath`, each start saves in a new `version_N`, beside those of other scripts. So
    such paths are listed in a file in `home`. Each checkpoint has the `label` of its training.
    """

    def __init__(
        self,
        folders: list[str],
        home: str | None,
        suffix: str,
        filesystem_of: Callable[[str], Any],
        label: str,
    ) -> None:
        self._folders = list(map(_absolute, folders))
        self._list = Path(home, LIST.format(label)).absolute() if home else None
        self._suffix, self._filesystem_of, self._label = suffix, filesystem_of, label

    def note(self, path: str) -> None:
        """Call this before the trainer saves there."""
        path = _absolute(path)
        if self._list and os.path.dirname(path) not in self._folders and path not in self._noted():
            json_lines.append(self._list, path)

    def has_noted(self, path: str) -> bool:
        return _absolute(path) in self._noted()

    def paths(self) -> list[str]:
        paths = {path for folder in self._folders for path in self._files_in(folder)}
        paths |= {path for path in self._noted() if self._filesystem_of(path).exists(path)}
        return sorted(filter(self._is_this_trainings, paths), key=self._order, reverse=True)

    def examine(self, path: str) -> Foreign:
        saved = self._read(path)
        is_sharded = self._filesystem_of(path).isdir(path)
        if ("lr_schedulers" if is_sharded else "optimizer_states") not in saved:
            raise OnlyWeightsError("it has only weights, from which Lightning cannot resume")
        ours = saved.get(OUR_KEY, {})
        lacks = "the gradients that were being accumulated" if ours.get("is_accumulating") else ""
        return Foreign(saved["global_step"], path, lacks, ours.get("run", ""))

    def _read(self, path: str) -> Any:
        filesystem = self._filesystem_of(path)
        # A sharded checkpoint is a folder, in which this file is written last.
        with filesystem.open(f"{path}/meta.pt" if filesystem.isdir(path) else path) as file:
            return read_inertly(file)

    def _is_this_trainings(self, path: str) -> bool:
        """One that does not say, or is torn, is the folder's first training's."""
        with contextlib.suppress(Exception):
            return bool(self._read(path)[OUR_KEY]["label"] == self._label)
        return not self._label

    def _noted(self) -> list[str]:
        return json_lines.read(self._list) if self._list else []

    def _files_in(self, folder: str) -> list[str]:
        filesystem = self._filesystem_of(folder)
        paths = filesystem.ls(folder, detail=False) if filesystem.exists(folder) else ()
        names = (os.path.basename(path) for path in paths if path.endswith(self._suffix))
        return [f"{folder}/{name}" for name in names]

    def _order(self, path: str) -> tuple[float, str]:
        """A file that has no step to be read comes first, so that it is warned of."""
        try:
            return self.examine(path).step, path
        except Exception:
            return float("inf"), path


def _absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.realpath(path)
