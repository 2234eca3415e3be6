"""Writes the file that makes a published step's folder an ordinary `torch.distributed.checkpoint`.

The keys are those that torch would give to a dict of the objects' `state_dict`s, with rank 0's
values. If rank R has a different tensor under the same key, it is listed under `rank-R`.

The file lists every shard of every rank. It is written as a stream, from one index at a time.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.access import exists, names_in
from elastic_agent.runtime.checkpoints.parts import Checkpoint, place_of
from elastic_agent.runtime.checkpoints.pickle_stream import PickleStream, call, integer, value
from elastic_agent.runtime.checkpoints.structure import KeyPath, is_plain, leaves
from elastic_agent.runtime.checkpoints.tensors import dtype_of
from elastic_agent.runtime.snapshots.buffer import Entry

_VALUES = "__0_1.distcp"  # the file for values that are not tensors, such as a learning rate
_DRAFT = ".draft-"


def write_metadata(folder: Path, between_ranks: Callable[[], None] = lambda: None) -> None:
    """Write the metadata if it is still missing. `between_ranks` may raise to give up.

    Several processes may call this at once, and any of them may be killed.
    """
    if not files.lacks_metadata(folder):
        return
    try:
        # The metadata gets its name last, so that it never lists values that are not there.
        with _draft(folder / files.METADATA) as file, _draft(folder / _VALUES) as values:
            _write(Checkpoint(folder), file, values, between_ranks)
            files.append_checksum(file)
    except FileNotFoundError:
        if not exists(folder / files.METADATA):  # Otherwise a faster writer removed the drafts.
            raise
    for name in names_in(folder):
        if name.startswith(_DRAFT):
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[IO[bytes]]:
    """The draft is inside the step's folder, so the rename fails if that folder is replaced."""
    draft = path.with_name(_DRAFT + os.urandom(8).hex())
    try:
        with open(draft, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def _write(
    checkpoint: Checkpoint, file: IO[bytes], values: IO[bytes], between_ranks: Callable[[], None]
) -> None:
    listing, first = _Listing(PickleStream(file.write)), checkpoint.part(0)
    for rank in range(checkpoint.size):
        between_ranks()
        _list_part(listing, checkpoint, rank)
    for path, leaf in leaves(first.structure):
        if is_plain(leaf):
            torch.save(leaf, pickled := io.BytesIO())
            listing.add_value(path, values.tell(), values.write(pickled.getvalue()))
    listing.finish()


def _list_part(listing: "_Listing", checkpoint: Checkpoint, rank: int) -> None:
    @cache  # only for this part: a `Checkpoint` would keep every index in memory
    def index_of(other: int) -> dict[str, Any]:
        return files.read_index(checkpoint.folder, other) if other else checkpoint.part(0).index

    index = index_of(rank)
    for name, path in index["paths"].items():
        dtype, shape, size, whole, start, *_ = index["entries"][name]
        whole = shape if whole is None else whole
        start = tuple(start) if start else (0,) * len(shape)
        tensor, digest = listing.tensor(tuple(path), dtype, whole), hash(index["digests"][name])
        is_alike = tensor.dtype == dtype and tensor.whole == whole
        if is_alike and (tensor.digests.get(start) == digest or (not size and all(whole))):
            continue  # It is a replica, or an uneven split has left this rank nothing.
        if not is_alike or start in tensor.digests:
            tensor, start = listing.tensor((f"rank-{rank}", *path), dtype, shape), (0,) * len(shape)
        listing.add_chunk(tensor, start, tuple(shape), digest, place_of(name, rank, index_of))


@dataclass
class _Tensor:
    dtype: str
    whole: list[int]
    key: bytes  # This field and the next are pickle code.
    chunks: bytes
    digests: dict[tuple[int, ...], int] = field(default_factory=dict)  # hashed, by the starts


class _Listing:
    """Adds to the pickle of a `Metadata`. Objects that repeat, such as shapes, are pickled once."""

    def __init__(self, stream: PickleStream) -> None:
        self._stream = stream
        self._tensors: dict[KeyPath, _Tensor] = {}
        self._descriptions, self._paths, self._places = (stream.keep(value({})) for _ in range(3))
        self._kept = cache(lambda small: stream.keep(value(small)))
        self._index, self._place = map(self._kept, (MetadataIndex, filesystem._StorageInfo))
        self._extent = cache(self._keep_extent)

    def tensor(self, path: KeyPath, dtype: str, whole: list[int]) -> _Tensor:
        """Return the tensor at `path`, and list it first if it is new."""
        if path not in self._tensors:
            chunks = self._stream.keep(value([]))
            properties = value(TensorProperties(dtype_of(Entry(dtype, whole, 0))))
            kind, size = self._kept(TensorStorageMetadata), value(torch.Size(whole))
            key = self._add(path, call(kind, properties, size, chunks))
            self._tensors[path] = _Tensor(dtype, whole, key, chunks)
        return self._tensors[path]

    def add_chunk(
        self,
        tensor: _Tensor,
        start: tuple[int, ...],
        shape: tuple[int, ...],
        digest: int,
        place: tuple[str, int, int],
    ) -> None:
        start, offsets, extent = self._extent(start, shape)
        tensor.digests[start] = digest
        self._stream.append(tensor.chunks, extent)
        self._locate(call(self._index, tensor.key, offsets), *place)

    def add_value(self, path: KeyPath, offset: int, length: int) -> None:
        key = self._add(path, value(BytesStorageMetadata()))
        self._locate(call(self._index, key), _VALUES, offset, length)

    def finish(self) -> None:
        self._stream.finish(
            value(Metadata({}, storage_meta=StorageMeta())),
            state_dict_metadata=self._descriptions,
            planner_data=self._paths,
            storage_data=self._places,
            version=value(getattr(filesystem, "CURRENT_DCP_VERSION", None)),
        )

    def _keep_extent(
        self, start: tuple[int, ...], shape: Sequence[int]
    ) -> tuple[tuple[int, ...], bytes, bytes]:
        """Return one `start` tuple for all tensors to share, and code for it and for the chunk."""
        extent = ChunkStorageMetadata(torch.Size(start), torch.Size(shape))
        return start, self._stream.keep(value(extent.offsets)), self._stream.keep(value(extent))

    def _add(self, path: KeyPath, description: bytes) -> bytes:
        key = self._stream.keep(value(".".join(map(str, path))))
        self._stream.set_item(self._descriptions, key, description)
        self._stream.set_item(self._paths, key, value(path))
        return key

    def _locate(self, index: bytes, file: str, offset: int, length: int) -> None:
        place = call(self._place, self._kept(file), integer(offset), integer(length))
        self._stream.set_item(self._places, index, place)
