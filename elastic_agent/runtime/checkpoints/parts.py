"""Reads one rank's part of a checkpoint, and checks each tensor against its digest."""

import io
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from elastic_agent.runtime.checkpoints.folder import ABOUT
from elastic_agent.runtime.checkpoints.outline import (
    SKELETON,
    KeyPath,
    Reference,
    leaves,
    outline,
    paths_of,
)
from elastic_agent.runtime.checkpoints.tensors import bytes_of, dtype_of, entry_of
from elastic_agent.runtime.snapshots.buffer import Entry, digest_of

FORMAT = 4
METADATA = ".metadata"


class MismatchError(ValueError):
    """The saved state is whole, and is not for this job. `diagnose` matches this by name."""


def index_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}" / "index.json"


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def digest_of_metadata(folder: Path) -> str:
    return xxhash.xxh3_128_hexdigest((folder / METADATA).read_bytes())


class Checkpoint:
    """One step's folder. If it is damaged, any use of it may raise any `Exception`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parts: dict[int, Part] = {}
        self.size: int = self.part(0).index["size"]
        if self.size < 1:
            raise ValueError("its index lists no ranks")

    def part(self, rank: int) -> "Part":
        if rank not in self._parts:
            index = json.loads(index_file(self.folder, rank).read_text())
            if index["format"] not in _READERS:
                raise MismatchError(
                    f"{self.folder} is from a later torchrun-resilient. Upgrade it."
                )
            self._parts[rank] = _READERS[index["format"]](self, rank, index)
        return self._parts[rank]

    def check_metadata(self) -> None:
        """A checkpoint that torch cannot read, or whose step is in doubt, should be saved again."""
        index = self.part(0).index
        if "metadata" in index and index["metadata"] != digest_of_metadata(self.folder):
            raise ValueError(f"{METADATA} is not as it was saved")
        if "about" in index and index["about"] != json.loads((self.folder / ABOUT).read_bytes()):
            raise ValueError(f"{ABOUT} is not as it was saved")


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
    def outline(self) -> dict[str, Any]:
        skeleton = self.read(SKELETON)
        return outline(bytes_of(skeleton))

    def read(self, name: str) -> torch.Tensor:
        tensor = self._read(name)
        if digest_of(entry_of(tensor), bytes_of(tensor)) != self.digests[name]:
            raise ValueError(f"{name} is not as it was saved")
        return tensor

    def read_all(self) -> dict[str, torch.Tensor]:
        return {name: self.read(name) for name in self.digests}

    @abstractmethod
    def _read(self, name: str) -> torch.Tensor: ...


class PartOfFormat2(Part):
    """A tensor is stored once under its digest: by this rank, by rank 0, or by this rank's twin.

    Formats 3 and 4 store tensors in the same way.
    """

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {name: Entry._make(fields) for name, fields in self.index["entries"].items()}

    @cached_property
    def paths(self) -> dict[str, KeyPath]:
        return {name: tuple(path) for name, path in self.index["paths"].items()}

    def place(self, name: str) -> tuple[str, int, int]:
        """Return the file that has the tensor, and its offset and length there."""
        for rank in (self.rank, 0, self.index["twin"]):
            if found := self._checkpoint.part(rank).index["stored"].get(self.digests[name]):
                return data_file(rank), found[0], found[1]
        raise ValueError(f"{name} was not saved")

    def _read(self, name: str) -> torch.Tensor:
        file_name, offset, length = self.place(name)
        return _load(self._checkpoint.folder / file_name, offset, length)


class PartOfFormat1(Part):
    """Each `rank-R` is a checkpoint of torch's by itself, without what is the same as rank 0's."""

    @cached_property
    def entries(self) -> dict[str, Entry]:
        entries = {name: _entry_in(digest) for name, digest in self.digests.items()}
        for _, leaf in leaves(self.outline):
            if isinstance(leaf, Reference) and leaf.sharding:
                (_, _, mesh), placements, whole, _ = leaf.sharding
                start = self._start_of_shard(mesh, placements, whole)
                entries[leaf.name] = entries[leaf.name]._replace(whole=list(whole), start=start)
        return entries

    @cached_property
    def paths(self) -> dict[str, KeyPath]:
        return paths_of(self.outline)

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
        """This format has only the mesh's shape. Its ranks are taken to be in their usual order."""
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


_READERS: dict[int, type[Part]] = {
    1: PartOfFormat1,
    2: PartOfFormat2,
    3: PartOfFormat2,
    4: PartOfFormat2,
}


def _load(path: Path, offset: int, length: int) -> torch.Tensor:
    with open(path, "rb") as file:
        file.seek(offset)
        tensor: torch.Tensor = torch.load(io.BytesIO(file.read(length)), weights_only=True)
    return tensor


def _entry_in(digest: str) -> Entry:
    """A digest begins with the tensor's type and shape."""
    dtype, _, shape = digest[: digest.index("]")].partition("[")
    entry = Entry(dtype, json.loads(f"[{shape}]"), 0)
    return entry._replace(size=math.prod(entry.shape) * dtype_of(entry).itemsize)
