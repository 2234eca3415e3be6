"""Finds a Lightning trainer's checkpoints, and reads their steps without running their code."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elastic_agent.runtime.checkpoints.outline import unpickle_inertly
from elastic_agent.runtime.frameworks.foreign import OnlyWeightsError, is_remote
from elastic_agent.runtime.state.sources import Foreign

LIST = "_resilient_checkpoints.jsonl"
OUR_KEY = "torchrun_resilient"  # in a checkpoint's dict, for what Lightning does not save


class LightningCheckpoints:
    """Those in the folders that the script has named, and all others that we have seen it save.

    Without a `dirpath`, each start saves in a new `version_N`, beside those of other scripts. So
    such paths are listed in a file in `home`.
    """

    def __init__(
        self, folders: list[str], home: str | None, suffix: str, filesystem_of: Callable[[str], Any]
    ) -> None:
        self._folders = list(map(_absolute, folders))
        self._list = Path(home, LIST).absolute() if home else None
        self._suffix, self._filesystem_of = suffix, filesystem_of

    def note(self, path: str) -> None:
        """Call this before the trainer saves there."""
        path = _absolute(path)
        if self._list and os.path.dirname(path) not in self._folders and path not in self._noted():
            self._list.parent.mkdir(parents=True, exist_ok=True)
            with self._list.open("a") as file:
                file.write(f"\n{json.dumps(path)}")

    def has_noted(self, path: str) -> bool:
        return _absolute(path) in self._noted()

    def paths(self) -> list[str]:
        paths = {path for folder in self._folders for path in self._files_in(folder)}
        paths |= {path for path in self._noted() if self._filesystem_of(path).exists(path)}
        return sorted(paths, key=self._order, reverse=True)

    def examine(self, path: str) -> Foreign:
        filesystem = self._filesystem_of(path)
        # A sharded checkpoint is a folder, in which this file is written last.
        is_sharded = filesystem.isdir(path)
        main_file = f"{path}/meta.pt" if is_sharded else path
        with filesystem.open(main_file) as file, zipfile.ZipFile(file) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            saved = unpickle_inertly(archive.read(name), lambda _: None)
        if ("lr_schedulers" if is_sharded else "optimizer_states") not in saved:
            raise OnlyWeightsError("it has only weights, from which Lightning cannot resume")
        is_accumulating = saved.get(OUR_KEY, {}).get("is_accumulating")
        lacks = "the gradients that were being accumulated" if is_accumulating else ""
        return Foreign(saved["global_step"], path, lacks)

    def _noted(self) -> list[str]:
        paths = []
        for line in (
            self._list.read_text().split("\n") if self._list and self._list.exists() else ()
        ):
            with contextlib.suppress(ValueError):  # A kill has cut it short.
                paths.append(json.loads(line))
        return paths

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
