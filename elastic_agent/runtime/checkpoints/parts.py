"""Reads one rank's part of a checkpoint, and checks each tensor against its digest."""

import io
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.access import exists
from elastic_agent.runtime.checkpoints.structure import (
    STRUCTURE,
    KeyPath,
    Reference,
    leaves,
    paths_of,
    read_structure,
)
from elastic_agent.runtime.checkpoints.tensors import bytes_of, dtype_of, entry_of
from elastic_agent.runtime.errors import DamageError
from elastic_agent.runtime.snapshots.buffer import Entry, digest_of

FORMAT = 4


# Do not move this class: `diagnose` matches its full name in tracebacks.
class MismatchError(ValueError):
    """The saved state is intact, but this job cannot use it.

    The job fails without a restart. The message names the difference and the fix. The common cases
    are these:

    - The optimizer's settings have changed. Pass `hyperparameters="new"` or `"saved"`.
    - The number of ranks has changed, and some state cannot be resharded. Name it in `reset`.
    - `restore` was given an object that the saved state lacks. Use the original names.
    - Another running job uses the folder. Give each job its own folder.
    """


class Checkpoint:
    """One step's folder. Its methods raise `DamageError` for damage, never for a disk failure."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parts: dict[int, Part] = {}
        first = self.part(0).index
        with files.detecting_damage(folder):
            self.size: int = first["size"]
            has_more = first["format"] > 1 and exists(files.index_file(folder, self.size))
            if self.size < 1 or has_more:
                raise DamageError("its index has the wrong number of ranks")

    def part(self, rank: int) -> "Part":
        if rank not in self._parts:
            index = files.read_index(self.folder, rank)
            if isinstance(index.get("format"), int) and index["format"] > FORMAT:
                raise MismatchError(
                    f"{self.folder} is from a later torchrun-resilient. Upgrade it."
                )
            with files.detecting_damage(self.folder):
                part = _READERS[index["format"]](self, rank, index)
                part.check_index()
            self._parts[rank] = part
        return self._parts[rank]


class Part(ABC):
    def __init__(self, checkpoint: Checkpoint, rank: int, index: dict[str, Any]) -> None:
        self._checkpoint, self.rank, self.index = checkpoint, rank, index
        self.digests: dict[str, str] = index["digests"]  # by the names of all its tensors

    @property
    @abstractmethod
    def entries(self) -> dict[str, Entry]: ...

    @property
    @abstractmethod
    def paths(self) -> dict[str, KeyPath]: ...

    @cached_property
    def structure(self) -> dict[str, Any]:
        pickled = self.read(STRUCTURE)  # The name keeps the tensor alive for `bytes_of`.
        return read_structure(bytes_of(pickled))

    def read(self, name: str) -> torch.Tensor:
        with files.detecting_damage(self._checkpoint.folder):
            tensor = self._read(name)
        if digest_of(entry_of(tensor), bytes_of(tensor)) != self.digests[name]:
            raise DamageError(f"{name} has changed since it was saved")
        return tensor

    def read_all(self) -> dict[str, torch.Tensor]:
        return {name: self.read(name) for name in self.digests}

    def check_index(self) -> None:
        """Check the index's fields against each other: up to version 0.5.0 it has no checksum."""
        if STRUCTURE not in self.digests:
            raise DamageError(f"rank {self.rank}'s index lists no structure")

    @abstractmethod
    def _read(self, name: str) -> torch.Tensor: ...


class PartOfFormat2(Part):
    """Formats 2 to 4. A tensor is stored once, under its digest.

    It is in the file of this rank, of rank 0, or of this rank's twin: a rank with equal shards.
    """

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {name: Entry._make(fields) for name, fields in self.index["entries"].items()}

    @cached_property
    def paths(self) -> dict[str, KeyPath]:
        return {name: tuple(path) for name, path in self.index["paths"].items()}

    def check_index(self) -> None:
        super().check_index()
        described = {name: f"{e.dtype}{e.shape}" for name, e in self.entries.items()}
        digested = {name: digest[: digest.index("]") + 1] for name, digest in self.digests.items()}
        if described != digested or not self.paths.keys() <= self.digests.keys():
            raise DamageError(f"rank {self.rank}'s index contradicts itself")

    def _read(self, name: str) -> torch.Tensor:
        file_name, offset, length = place_of(
            name, self.rank, lambda rank: self._checkpoint.part(rank).index
        )
        return _load(self._checkpoint.folder / file_name, offset, length)


class PartOfFormat1(Part):
    """Each `rank-R` is a torch checkpoint of its own, less the tensors that equal rank 0's."""

    @cached_property
    def entries(self) -> dict[str, Entry]:
        entries = {name: _entry_in(digest) for name, digest in self.digests.items()}
        for _, leaf in leaves(self.structure):
            if isinstance(leaf, Reference) and leaf.sharding:
                (_, _, mesh), placements, whole, _ = leaf.sharding
                start = self._start_of_shard(mesh, placements, whole)
                entries[leaf.name] = entries[leaf.name]._replace(whole=list(whole), start=start)
        return entries

    @cached_property
    def paths(self) -> dict[str, KeyPath]:
        return paths_of(self.structure)

    @cached_property
    def _places(self) -> dict[str, Any]:
        from torch.distributed.checkpoint import FileSystemReader  # It takes a second to import.

        metadata = FileSystemReader(self._checkpoint.folder / f"rank-{self.rank}").read_metadata()
        return {index.fqn: place for index, place in metadata.storage_data.items()}

    def _read(self, name: str) -> torch.Tensor:
        if name in self.index["borrowed"]:
            return self._checkpoint.part(0)._read(name)
        place = self._places[name]
        folder = self._checkpoint.folder / f"rank-{self.rank}"
        return _load(folder / place.relative_path, place.offset, place.length)

    def _start_of_shard(
        self, mesh: Sequence[int], placements: Sequence[Any], whole: Sequence[int]
    ) -> list[int]:
        """Format 1 has only the mesh's shape, so assume that its ranks are in the usual order."""
        kinds = {type(placement).__name__ for placement in placements}
        if math.prod(mesh) != self._checkpoint.size or kinds - {"Shard", "Replicate"}:
            raise MismatchError(
                f"{self._checkpoint.folder} is in the first format, which does not say where these "
                f"shards belong. Run the job on {self._checkpoint.size} ranks until it saves again."
            )
        start, left = [0] * len(whole), list(whole)
        for axis, placement in enumerate(placements):
            if type(placement).__name__ == "Shard":
                dim = placement.parts[-1][0]["dim"]
                place = self.rank // math.prod(mesh[axis + 1 :]) % mesh[axis]
                each = math.ceil(left[dim] / mesh[axis])
                skipped = min(left[dim], place * each)
                start[dim], left[dim] = start[dim] + skipped, min(each, left[dim] - skipped)
        return start


_READERS: dict[int, type[Part]] = {1: PartOfFormat1, **dict.fromkeys((2, 3, 4), PartOfFormat2)}


def place_of(
    name: str, rank: int, index_of: Callable[[int], Mapping[str, Any]]
) -> tuple[str, int, int]:
    """Return the file that has a rank's tensor, and its offset and length there."""
    index = index_of(rank)
    for writer in (rank, 0, index["twin"]):
        if found := index_of(writer)["stored"].get(index["digests"][name]):
            return files.data_file(writer), found[0], found[1]
    raise DamageError(f"{name} was not saved")


def _load(path: Path, offset: int, length: int) -> torch.Tensor:
    with open(path, "rb") as file:
        if offset + length > os.fstat(file.fileno()).st_size:
            raise DamageError(f"{path.name} is cut short")
        file.seek(offset)
        tensor: torch.Tensor = torch.load(io.BytesIO(file.read(length)), weights_only=True)
    return tensor


def _entry_in(digest: str) -> Entry:
    """Parse a tensor's type and shape from the start of its digest."""
    dtype, _, shape = digest[: digest.index("]")].partition("[")
    entry = Entry(dtype, json.loads(f"[{shape}]"), 0)
    return entry._replace(size=math.prod(entry.shape) * dtype_of(entry).itemsize)
