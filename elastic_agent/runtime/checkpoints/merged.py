"""Merges all ranks' parts of a checkpoint into one state, whose sharded tensors are whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError, Part
from elastic_agent.runtime.checkpoints.structure import STRUCTURE, KeyPath
from elastic_agent.runtime.checkpoints.tensors import dtype_of
from elastic_agent.runtime.snapshots.buffer import Entry


@dataclass(frozen=True)
class Chunk:
    """One rank's piece of a tensor: a shard, or the whole tensor."""

    part: Part
    name: str

    @property
    def entry(self) -> Entry:
        return self.part.entries[self.name]

    @property
    def digest(self) -> str:
        return self.part.digests[self.name]

    @property
    def whole(self) -> list[int]:
        return self.entry.shape if self.entry.whole is None else self.entry.whole

    @property
    def start(self) -> tuple[int, ...]:
        return tuple(self.entry.start or [0] * len(self.entry.shape))


@dataclass
class WholeTensor:
    first: Chunk  # the lowest rank's chunk
    chunks: dict[tuple[int, ...], Chunk] = field(default_factory=dict)  # by their starts
    # Chunks that conflict with those above, such as another rank's batch norm statistics.
    others: list[Chunk] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        is_alike = (chunk.entry.dtype, chunk.whole) == (self.first.entry.dtype, self.first.whole)
        if is_alike and not chunk.entry.size and all(chunk.whole):
            return  # An uneven split leaves some ranks nothing.
        if not is_alike or self.chunks.setdefault(chunk.start, chunk).digest != chunk.digest:
            self.others.append(chunk)

    def chunks_in(self, start: Sequence[int], shape: Sequence[int]) -> list[Chunk]:
        return [
            c for c in self.chunks.values() if all(overlap(start, shape, c.start, c.entry.shape))
        ]

    def read(
        self, start: Sequence[int] | None = None, shape: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Read a region, or the whole tensor. Only chunks that overlap the region are loaded."""
        if start is None or shape is None:
            start, shape = [0] * len(self.first.whole), self.first.whole
        region = torch.empty(list(shape), dtype=dtype_of(self.first.entry), device="cpu")
        filled = 0
        for chunk in self.chunks_in(start, shape):
            spans = overlap(start, shape, chunk.start, chunk.entry.shape)
            values = chunk.part.read(chunk.name)[_slices(spans, chunk.start)]
            region[_slices(spans, start)] = values
            filled += values.numel()
        if filled != region.numel():
            raise MismatchError(f"the saved shards of {self.first.name} do not make up one tensor.")
        return region


def merge(checkpoint: Checkpoint) -> dict[KeyPath | str, WholeTensor]:
    """Return every tensor by its path, or by its name if it has none."""
    tensors: dict[KeyPath | str, WholeTensor] = {}
    for part in map(checkpoint.part, range(checkpoint.size)):
        for name in part.entries:
            if name != STRUCTURE:
                chunk = Chunk(part, name)
                tensors.setdefault(part.paths.get(name, name), WholeTensor(chunk)).add(chunk)
    return tensors


def overlap(
    start: Sequence[int], shape: Sequence[int], at: Sequence[int], size: Sequence[int]
) -> list[range]:
    """Return the indices that two regions have in common, in each dimension."""
    return [
        range(max(one, other), min(one + length, other + other_length))
        for one, length, other, other_length in zip(start, shape, at, size, strict=True)
    ]


def _slices(spans: Sequence[range], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(spans, origin, strict=True))
