"""Finds `step-N` folders that `torch.distributed.checkpoint` wrote with its own storage."""

import os
import pickle
from collections.abc import Collection

from fsspec.core import url_to_fs

from elastic_agent.runtime.checkpoints.folder import OTHERS_STEP
from elastic_agent.runtime.frameworks.framework_checkpoints import OnlyWeightsError, names_at
from elastic_agent.runtime.state.sources import FrameworkCheckpoint

METADATA = ".metadata"  # torch writes this file last.


class DistributedCheckpoints:
    def __init__(self, folder: str, required: Collection[str] = ()) -> None:
        """A checkpoint without all the top-level keys in `required` counts as weights only."""
        self.folder, self._required = folder.rstrip("/"), required
        self.filesystem, _ = url_to_fs(folder)

    def paths(self) -> list[str]:
        names = names_at(self.filesystem, self.folder)
        found = [f"{self.folder}/{name}" for name in names if OTHERS_STEP.fullmatch(name)]
        return sorted(found, key=step_of, reverse=True)

    def step(self, path: str) -> int:
        return step_of(path)

    def examine(self, path: str) -> FrameworkCheckpoint:
        files = self.filesystem.ls(path, detail=True)
        sizes = {os.path.basename(file["name"]): file["size"] for file in files}
        if METADATA not in sizes:
            if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in sizes):
                raise OnlyWeightsError("it is an export")
            raise ValueError(f"it has no {METADATA}")
        with self.filesystem.open(f"{path}/{METADATA}") as file:
            metadata = pickle.load(file)  # as torch does to load the checkpoint
        for item in metadata.storage_data.values():
            if sizes.get(item.relative_path, 0) < item.offset + item.length:
                raise ValueError(f"{item.relative_path} is cut short")
        keys = {key.partition(".")[0] for key in metadata.state_dict_metadata}
        if not keys.issuperset(self._required):
            raise OnlyWeightsError("it has only weights")
        return FrameworkCheckpoint(step_of(path), path)


def step_of(path: str) -> int:
    return int(path.rpartition("step-")[2])
