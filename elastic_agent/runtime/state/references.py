"""Makes the `Reference` and the `Entry` for each tensor, and reuses them in later snapshots.

Each snapshot reads every tensor's `Traits` anew. A `Description` is made from the name and the
traits alone, so it is right for as long as those compare equal. Nothing here holds a tensor of the
script's, or depends on a tensor's id or address.
"""

import io
import operator
import pickle
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from elastic_agent.runtime.snapshots.buffer import Entry
from elastic_agent.runtime.state import sharding
from elastic_agent.runtime.state.originals import Place

Fields = tuple[str, str, Any, dict[str, Any]]  # a `Reference` in its pickled form


class Shard(NamedTuple):
    """What DTensors of one shape, mesh and placements have in common."""

    sharding: Any  # as in `Reference`
    mesh: tuple[str, bytes]  # as in `Reference`
    whole: list[int]  # as in `Entry`
    start: list[int]
    is_constant: bool  # see `sharding.has_constant_placements`


# These two are plain tuples, which are several times quicker to make than named ones.
# Of a dense tensor: dtype, shape, `Reference.layout` and `Reference.storage`.
Values = tuple[torch.dtype, torch.Size, tuple[tuple[int, ...], int, int], str]
Traits = tuple[
    str,  # the device
    bool,  # whether it requires a gradient
    bool,  # whether it is a parameter
    str,  # the name of the first reference to this very object
    Place | None,  # its place, if it is an original
    Values | None,  # None if no values are stored
    int | None,  # for a DTensor, the result of `Descriptions.number_of_shard`
]


class Description(NamedTuple):
    traits: Traits
    fields: Fields  # shared between snapshots, so it must not be changed
    entry: Entry | None  # None if no values are stored


class Descriptions:
    """One `Packer`'s descriptions."""

    def __init__(self, buffer_names: Collection[str]) -> None:
        self._buffer_names = buffer_names
        self._by_name: dict[str, Description] = {}
        self._shards: list[Shard] = []
        self._shard_numbers: dict[object, int] = {}
        # By id. Holding each mesh keeps its id from being reused.
        self._meshes: dict[int, tuple[Any, tuple[str, bytes]]] = {}

    def get(self, name: str, traits: Traits) -> Description:
        known = self._by_name.get(name)
        if known is None or known.traits != traits:
            known = self._by_name[name] = self._describe(name, traits)
        return known

    def keep_only(self, names: Collection[str]) -> None:
        if len(self._by_name) > len(names):
            self._by_name = {name: one for name, one in self._by_name.items() if name in names}

    def has_constant_placements(self, shard_number: int) -> bool:
        return self._shards[shard_number].is_constant

    def number_of_shard(self, whole: Any) -> int:
        """Return a number that two DTensors share only if they are sharded alike."""
        key = sharding.key_of(whole)
        if (number := self._shard_numbers.get(key)) is None:
            self._shards.append(self._shard_of(whole))
            number = self._shard_numbers[key] = len(self._shards) - 1
        return number

    def _shard_of(self, whole: Any) -> Shard:
        mesh = whole.device_mesh
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = mesh, (sharding.digest_of_ranks(mesh), pickle.dumps(mesh))
        start, _ = sharding.shard_of(whole.shape, mesh, whole.placements)
        saved_mesh, is_constant = self._meshes[id(mesh)][1], sharding.has_constant_placements(whole)
        return Shard(sharding.sharding_of(whole), saved_mesh, list(whole.shape), start, is_constant)

    def _describe(self, name: str, traits: Traits) -> Description:
        """Strings are interned, as a pickle shows whether two equal strings are one object."""
        device, requires_grad, is_parameter, first, place, values, shard_number = traits
        shard = None if shard_number is None else self._shards[shard_number]
        details: dict[str, Any] = {"requires_grad": requires_grad}
        if first != name:
            details["same_as"] = sys.intern(first)
        if is_parameter:
            details["is_parameter"] = True
        if place:
            details["original"] = tuple(sys.intern(p) if type(p) is str else p for p in place)
        if name in self._buffer_names:
            details["is_buffer"] = True
        entry = None
        if values:
            dtype, shape, layout, storage = values
            details["layout"], details["storage"] = layout, sys.intern(storage)
            entry = Entry(str(dtype), list(shape), shape.numel() * dtype.itemsize)
        if shard:
            details["mesh"] = shard.mesh
            if entry:
                entry = entry._replace(whole=shard.whole, start=shard.start)
            else:
                details["start"] = shard.start
        fields = sys.intern(name), sys.intern(device), shard and shard.sharding, details
        return Description(traits, fields, entry)


class Preamble:
    """The start of a structure: references that are pickled once, for many snapshots.

    Pickling a reference takes several times as long as checking its traits. So the preamble puts
    the references into the unpickler's memo, and leaves nothing on its stack. The rest of the
    pickle then has only an index into the memo for each. To a reader, it is one ordinary pickle.
    """

    def __init__(self, references: Iterable[Fields] = ()) -> None:
        self._references = list(references)
        file = io.BytesIO()
        self._pickler = pickle.Pickler(file)
        self._pickler.dump(self._references)
        self._pickled = file.getvalue().removesuffix(pickle.STOP) + pickle.POP

    def has_exactly(self, references: list[Fields]) -> bool:
        is_as_long = len(references) == len(self._references)
        return is_as_long and all(map(operator.is_, references, self._references))

    def begin(self, pickler: pickle.Pickler, file: io.BytesIO) -> None:
        """Write the preamble to the empty `file`, and let its `pickler` go on from there."""
        file.write(self._pickled)
        pickler.memo = self._pickler.memo  # This makes a copy.
