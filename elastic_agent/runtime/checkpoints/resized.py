"""Reads a checkpoint for another number of ranks than saved it.

With a `summary`, a rank opens only the indexes of the shards that it needs and of the
representative ranks. Without one, it merges every index.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic_agent.runtime.checkpoints.differences import contents
from elastic_agent.runtime.checkpoints.merged import Chunk, WholeTensor, merge, overlap
from elastic_agent.runtime.checkpoints.parts import Checkpoint
from elastic_agent.runtime.checkpoints.structure import STRUCTURE, KeyPath
from elastic_agent.runtime.checkpoints.summary import Summary


class Resized:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.first = checkpoint.part(0)
        ranks: Iterable[int]
        if fields := self.first.index.get("summary"):
            summary = Summary(**fields)
            self.tensors, ranks = _summarized(checkpoint, summary), summary.representatives
        else:
            self.tensors, ranks = merge(checkpoint), range(checkpoint.size)
        self._compared = list(map(checkpoint.part, ranks))
        self._conflicting = {
            chunk.name
            for tensor in self.tensors.values()
            if tensor.others
            for chunk in (*tensor.chunks.values(), *tensor.others)
        }

    def tensor(self, name: str) -> WholeTensor:
        """Return the whole of a tensor that has this name on rank 0."""
        return self.tensors[self.first.paths.get(name, name)]

    def differing_keys(self, name: str) -> list[Any]:
        """Return the keys of an object's state whose values are not the same on all ranks."""
        first, *others = (
            contents(part.structure.get(name), part.digests, self._conflicting)
            for part in self._compared
        )
        keys = dict.fromkeys(key for values in (first, *others) for key in values)
        return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


@dataclass
class _Group:
    """Finds the ranks that have saved a region. All tensors of a group have the same answer."""

    shards: Sequence[tuple[int, list[int], list[int]]]
    _found: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

    def ranks_in(self, start: Sequence[int], shape: Sequence[int]) -> list[int]:
        if (region := (*start, *shape)) not in self._found:
            self._found[region] = [
                rank for rank, at, size in self.shards if all(overlap(start, shape, at, size))
            ]
        return self._found[region]


class _ShardedTensor(WholeTensor):
    """Opens a rank's index only when a region needs that rank's shard."""

    def __init__(self, first: Chunk, checkpoint: Checkpoint, group: _Group) -> None:
        super().__init__(first)
        self._checkpoint, self._group = checkpoint, group

    def chunks_in(self, start: Sequence[int], shape: Sequence[int]) -> list[Chunk]:
        parts = map(self._checkpoint.part, self._group.ranks_in(start, shape))
        return [Chunk(part, self.first.name) for part in parts]


def _summarized(checkpoint: Checkpoint, summary: Summary) -> dict[KeyPath | str, WholeTensor]:
    """Return the tensors, as `merge` does. Their `others` stay empty."""
    groups = zip(summary.groups, map(_Group, summary.shards), strict=True)
    group_of = {name: group for names, group in groups for name in names}
    tensors: dict[KeyPath | str, WholeTensor] = {}
    # Some representative has each key that rank 0 lacks, such as one with a rank's number in it.
    for part in map(checkpoint.part, dict.fromkeys((0, *summary.representatives))):
        for name in part.entries:
            if name == STRUCTURE or (path := part.paths.get(name, name)) in tensors:
                continue
            chunk = Chunk(part, name)
            if name in group_of:
                tensors[path] = _ShardedTensor(chunk, checkpoint, group_of[name])
            else:
                tensors[path] = WholeTensor(chunk, {chunk.start: chunk})
    return tensors
