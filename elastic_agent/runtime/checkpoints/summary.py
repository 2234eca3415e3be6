"""A summary of all ranks' parts, with which another number of ranks needs only a few indexes.

Each rank condenses its own part into a short `Report` while it saves, and rank 0 combines the
reports. Tensors that are sharded alike form a group, whose shards are listed once. So the summary
grows with the ranks plus the tensors, and not with their product.

There is no summary if it could mislead: if the ranks have different sharded tensors, as in a
pipeline, or if two replicas of a shard differ. A reader then merges every index.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from elastic_agent.runtime.checkpoints.differences import ValueHasher, contents
from elastic_agent.runtime.checkpoints.structure import Reference, leaves
from elastic_agent.runtime.snapshots.buffer import Entry

_MOST_GROUPS = 1000  # This bounds the size of a report.


class Report(NamedTuple):
    differences: str  # a hash of the keys whose values are not the same as rank 0's
    grouping: str  # a hash of which sharded tensors the rank has, and of how they are sharded
    shards: list[tuple[list[int], list[int], str]]  # by group: start, shape, a hash of the values


class Summary(NamedTuple):
    """A summary is stored in rank 0's index, so these field names are part of the format."""

    # One rank for each set of keys in which ranks differ from rank 0, beginning with rank 0.
    representatives: list[int]
    groups: list[list[str]]  # the names of the sharded tensors
    shards: list[list[tuple[int, list[int], list[int]]]]  # by group: lowest rank, start, shape


class RankState:
    """What one rank contributes to the summary."""

    def __init__(
        self, state: Mapping[str, Any], entries: Mapping[str, Entry], digests: Mapping[str, str]
    ) -> None:
        self._entries, self._digests = entries, digests
        hash_of = ValueHasher(digests).hash_of
        # A hash of each value in each object's state, by a hash of its key.
        self.values = {
            _hash([name, hash_of(key)]): value
            for name in state
            for key, value in contents(state[name], digests).items()
        }
        found = {v.name: (path, v.sharding) for path, v in leaves(state) if type(v) is Reference}
        groups: dict[object, list[str]] = {}
        described = []
        for name, entry in entries.items():
            if entry.whole is not None:
                path, sharding = found.get(name, (None, None))
                kind = entry.dtype, str(entry.whole), hash_of(sharding)
                groups.setdefault(kind, []).append(name)
                described.append((name, path, kind))
        self.groups, self._grouping = list(groups.values()), _hash(described)

    def report(self, values_of_rank_0: Mapping[str, str]) -> Report | None:
        if len(self.groups) > _MOST_GROUPS:
            return None
        shards = []
        for names in self.groups:
            first, *others = (self._entries[name] for name in names)
            if any((other.start, other.shape) != (first.start, first.shape) for other in others):
                return None  # They are on different meshes that have one description.
            values = _hash([self._digests[name] for name in names])
            shards.append((first.start or [], first.shape, values))
        differing = {key for key, _ in self.values.items() ^ values_of_rank_0.items()}
        return Report(_hash(sorted(differing)), self._grouping, shards)


def summarize(groups: list[list[str]], reports: Sequence[Report | None]) -> Summary | None:
    """Combine the reports, which are in the order of the ranks. `groups` are rank 0's."""
    representatives: dict[str, int] = {}
    shards: list[list[tuple[int, list[int], list[int]]]] = [[] for _ in groups]
    values_at: dict[tuple[int, ...], str] = {}  # by group and start
    for rank, report in enumerate(reports):
        if not (report and reports[0] and report.grouping == reports[0].grouping):
            return None
        representatives.setdefault(report.differences, rank)
        for group, (start, shape, values) in enumerate(report.shards):
            if not all(shape):
                continue  # An uneven split leaves some ranks nothing.
            if (place := (group, *start)) not in values_at:
                shards[group].append((rank, start, shape))
            if values_at.setdefault(place, values) != values:
                return None
    return Summary(list(representatives.values()), groups, shards)


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
