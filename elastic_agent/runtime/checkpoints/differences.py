"""Finds the parts of a checkpoint's state that differ between the ranks that saved it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from elastic_agent.runtime.checkpoints.merged import WholeTensor
from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.checkpoints.structure import Opaque, Reference, leaves

# Names of common buffers. Buffers are marked as such only in a module given to `restore` directly.
_USUAL_BUFFER = re.compile(r"(running_mean|running_var|num_batches_tracked)$")
_CONTAINERS = (Opaque, dict, list, tuple, set, frozenset)


class ValueHasher:
    """Hashes values of a structure, so that equal values have equal hashes in every process."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests = digests
        # By id. Each value is kept alive here, so that no other can get its id.
        self._known: dict[int, tuple[object, str]] = {}

    def hash_of(self, value: object) -> str:
        if isinstance(value, Reference):
            return self._digests[value.name]
        if isinstance(value, bytes | bytearray):
            return xxhash.xxh3_128_hexdigest(value)
        if not isinstance(value, _CONTAINERS):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            items = value.parts if isinstance(value, Opaque) else value
            hashes = list(map(self.hash_of, items.items() if isinstance(items, dict) else items))
            if isinstance(value, set | frozenset):
                hashes.sort()
            self._known[id(value)] = value, _hash((type(value).__name__, hashes))
        return self._known[id(value)][1]


def contents(
    state: object, digests: Mapping[str, str], conflicting: Collection[str] = ()
) -> dict[Any, str]:
    """Hash each value of an object's state on one rank, by its key.

    All shards of a tensor count as equal, unless its name is in `conflicting`.
    """
    hash_of = ValueHasher(digests).hash_of

    def content(leaf: object) -> str:
        is_shard = isinstance(leaf, Reference) and leaf.sharding and leaf.name not in conflicting
        return "sharded" if is_shard else hash_of(leaf)

    items = state.items() if isinstance(state, Mapping) else [("", state)]
    return {key: _hash([(p, content(leaf)) for p, leaf in leaves(value)]) for key, value in items}


def may_differ(reference: Reference, whole: WholeTensor) -> bool:
    """Whether a tensor is a buffer or a generator's state, which may differ between ranks."""
    entry = whole.first.entry
    is_generator_state = entry.dtype == "torch.uint8" and len(entry.shape) == 1
    is_a_buffer = reference.is_buffer or bool(_USUAL_BUFFER.search(reference.name))
    return is_a_buffer or is_generator_state


def is_among(name: str, given: Collection[str]) -> bool:
    """Whether `name`, or a dotted prefix of it, is among the `given` names."""
    return any(name == other or name.startswith(f"{other}.") for other in given)


def refuse_to_reset(saved_by: int, names: list[str], reset: Collection[str]) -> None:
    """Raise unless the user's `reset` argument covers every one of `names`."""
    if unnamed := [name for name in names if not is_among(name, reset)]:
        raise MismatchError(
            f"the state was saved by {saved_by} rank{'s' * (saved_by > 1)}, and no other number "
            f"of ranks can resume from its {', '.join(unnamed[:4])}. Run that many, or pass "
            f"reset={unnamed[:4]!r} to start that part afresh, which may repeat data."
        )


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
