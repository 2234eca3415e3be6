"""Reads a snapshot's structure without running any code that it names.

The structure is the pickle of everything but the tensors. It may name the script's classes, which
only workers have. Here they become inert stand-ins, and each tensor becomes a `Reference`.
"""

import collections
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

STRUCTURE = "skeleton"  # its stored name among a snapshot's tensors, where it is a byte tensor

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """Stands for a tensor in the structure. Its fields' names are part of the stored format."""

    name: str  # the key of its values, which are contiguous, among the snapshot's tensors
    device: str
    sharding: Any  # None, or a DTensor's description of its mesh, placements, shape and stride
    # Formats 1 and 2 have none of the fields below.
    requires_grad: bool | None = None
    is_parameter: bool = False
    attributes: dict[str, Any] | None = None  # the attributes that the script has set on it
    layout: tuple[tuple[int, ...], int, int] | None = None  # strides, offset, bytes of its storage
    storage: str | None = None  # the name of the first tensor in the same storage
    same_as: str | None = None  # the name of an earlier reference to this very object
    original: tuple[str | int, ...] | None = None  # its place, if it is an original (`Originals`)
    storage_of: Any = None  # the dtype, if the reference stands for a whole storage
    mesh: tuple[str, bytes] | None = None  # a digest of a DTensor's ranks, and its pickled mesh
    subclass: Any = None  # a DTensor's shard, if that is not a dense tensor
    start: list[int] | None = None  # where that shard starts, if its values are not stored
    is_buffer: bool = False  # whether it is a module's buffer; recorded from format 4 on

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Reference":
        """Make one from its pickled form: the first three fields, then a dict of any others."""
        return cls(*fields[:3], **dict(*fields[3:]))

    @property
    def is_stored(self) -> bool:
        """Whether the snapshot has a tensor of this name."""
        return self.start is None

    @property
    def is_of_an_earlier_format(self) -> bool:
        return self.requires_grad is None

    def __repr__(self) -> str:
        return f"Reference({self.name!r}, {self.sharding})"


class Opaque:
    """Stands for an object of any other class, and records what the pickle passes to it."""

    parts: list[Any]

    def __new__(cls, *args: object, **kwargs: object) -> "Opaque":
        self = super().__new__(cls)
        self.parts = [args, kwargs]
        return self

    def __call__(self, *args: object) -> "Opaque":
        self.parts.append(args)
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.parts}"


class Unpickler(pickle.Unpickler):
    """Calls `tensor_for` with the persistent id that the pickle has in each tensor's place."""

    def __init__(self, pickled: bytes | memoryview, tensor_for: Callable[[Any], object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensor_for = tensor_for

    def persistent_load(self, fields: Any) -> object:
        return self._tensor_for(fields)


class _InertUnpickler(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "collections" and name in ("OrderedDict", "defaultdict", "Counter"):
            return getattr(collections, name)
        return type(name, (Opaque,), {})


def unpickle_inertly(pickled: bytes | memoryview, tensor_for: Callable[[Any], object]) -> Any:
    return _InertUnpickler(pickled, tensor_for).load()


def read_structure(structure: bytes | memoryview) -> dict[str, Any]:
    """Return the state of each object that was given to `restore`, by the object's name."""

    def stand_in(fields: Sequence[Any]) -> object:
        reference = Reference.of(fields)
        return reference if reference.is_stored else reference.subclass

    state: dict[str, Any] = unpickle_inertly(structure, stand_in)[0]
    return state


def saved_hyperparameters(structure: bytes | memoryview) -> Any:
    """Return the saved `Hyperparameters.record`. Formats up to 3 have none."""
    unpickler = _InertUnpickler(structure, lambda _: None)
    has_extras = len(unpickler.load()) == 1  # They are a second pickle, from format 3 on.
    extras = unpickler.load() if has_extras else []
    return extras[3] if len(extras) == 4 else None


def leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Flatten a state as `torch.distributed.checkpoint` does: a list of plain data stays whole."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*path, str(key)))
    elif isinstance(value, list | tuple) and _has_branches(value):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def paths_of(state: Mapping[str, Any]) -> dict[str, KeyPath]:
    """Return each tensor's path in the state. A tensor inside a custom object has no path."""
    return {leaf.name: path for path, leaf in leaves(state) if isinstance(leaf, Reference)}


def is_plain(value: object) -> bool:
    """Whether `torch.load(weights_only=True)` can read the value."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | bytes | None)


def _has_branches(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(
        isinstance(item, Mapping | Reference)
        or (isinstance(item, list | tuple) and _has_branches(item))
        for item in items
    )
