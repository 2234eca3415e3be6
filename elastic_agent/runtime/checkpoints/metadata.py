"""Writes the file that makes a step's folder an ordinary `torch.distributed.checkpoint`.

The keys are those that torch would give to a dict of the objects' `state_dict`s, with rank 0's
values. If rank R has a different tensor under the same key, it is listed under `rank-R`.
"""

import io
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult

from elastic_agent.runtime.checkpoints.folder import synced
from elastic_agent.runtime.checkpoints.merged import Chunk, merge
from elastic_agent.runtime.checkpoints.parts import Checkpoint, PartOfFormat2
from elastic_agent.runtime.checkpoints.structure import KeyPath, is_plain, leaves
from elastic_agent.runtime.checkpoints.tensors import dtype_of

_VALUES = "__0_1.distcp"  # the file for values that are not tensors, such as a learning rate


def write_metadata(checkpoint: Checkpoint) -> None:
    listing = _Listing()
    for path, tensor in merge(checkpoint).items():
        if not isinstance(path, str):
            listing.add_tensor(path, tensor.first.whole, tensor.chunks)
            for other in tensor.others:
                whole = {(0,) * len(other.start): other}
                listing.add_tensor((f"rank-{other.part.rank}", *path), other.entry.shape, whole)
    with synced(checkpoint.folder / _VALUES) as file:
        for path, value in leaves(checkpoint.part(0).structure):
            if is_plain(value):
                torch.save(value, pickled := io.BytesIO())
                listing.add_value(path, file.tell(), file.write(pickled.getvalue()))
    FileSystemWriter(checkpoint.folder).finish(listing.metadata, [listing.places])


class _Listing:
    def __init__(self) -> None:
        self.metadata = Metadata({}, planner_data={})
        self.places: list[WriteResult] = []

    def add_tensor(
        self, path: KeyPath, shape: Sequence[int], chunks: dict[tuple[int, ...], Chunk]
    ) -> None:
        if not chunks:
            return
        extents = [
            ChunkStorageMetadata(torch.Size(start), torch.Size(chunk.entry.shape))
            for start, chunk in chunks.items()
        ]
        properties = TensorProperties(dtype_of(next(iter(chunks.values())).entry))
        key = self._add(path, TensorStorageMetadata(properties, torch.Size(shape), extents))
        for start, chunk in chunks.items():
            place = cast(PartOfFormat2, chunk.part).place(chunk.name)
            self._locate(MetadataIndex(key, start), *place)

    def add_value(self, path: KeyPath, offset: int, length: int) -> None:
        key = self._add(path, BytesStorageMetadata())
        self._locate(MetadataIndex(key), _VALUES, offset, length)

    def _add(self, path: KeyPath, description: Any) -> str:
        key = ".".join(map(str, path))
        self.metadata.state_dict_metadata[key] = description
        self.metadata.planner_data[key] = path
        return key

    def _locate(self, index: MetadataIndex, file: str, offset: int, length: int) -> None:
        self.places.append(WriteResult(index, length, _StorageInfo(file, offset, length)))
