"""Splits the script's objects into their dense tensors and a structure: everything else.

The structure is two pickles, one after the other: the objects' states, and then the `Extras`. In
both, each dense tensor is a `Reference`. Any other kind of tensor pickles itself as it does for
`torch.save`, and the tensors or storages inside it become references in their turn.
"""

import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import torch

from elastic_agent.runtime.checkpoints.structure import STRUCTURE, Unpickler
from elastic_agent.runtime.checkpoints.tensors import (
    as_storage,
    bytes_of,
    entry_of,
    is_dense,
    layout_of,
)
from elastic_agent.runtime.errors import last_line
from elastic_agent.runtime.snapshots.buffer import Entry, digest_of
from elastic_agent.runtime.snapshots.buffers import Snapshot
from elastic_agent.runtime.state import generators, optimizers, sharding, stateful
from elastic_agent.runtime.state.originals import Originals, Place, parameters_by_place

# Objects from these packages are known to unpickle, so they are not tested.
_TRUSTED_PACKAGES = ("builtins", "collections", "numpy", "torch")
_SCALARS = frozenset((int, float, str, bool, type(None)))
_STORAGES = (torch.UntypedStorage, torch.TypedStorage)

_Fields = tuple[str, str, Any, dict[str, Any]]  # a `Reference` in its pickled form


class Extras(NamedTuple):
    """What a snapshot has beside the objects' states."""

    generators: dict[str, Any]
    originals: dict[Place, Any]  # the originals in the states, except dense tensors
    parameter_kinds: dict[str, list[str]]  # of each optimizer; see `optimizers.parameter_kinds`
    hyperparameters: dict[str, Any] | None = None  # `Hyperparameters.record`, from format 4 on


@dataclass
class Packed:
    tensors: dict[str, torch.Tensor]  # the script's own, and the structure as a tensor of bytes
    entries: dict[str, Entry]
    # These two describe the objects' states alone, without the `Extras`.
    states_size: int  # how many bytes of the structure they take
    state_names: list[str]  # the names of their tensors

    def has_same_states(self, saved: Snapshot, states_size: int) -> bool:
        """Compare with a `saved` snapshot, whose `states_size` is given. This waits for the GPU."""
        structure = bytes_of(self.tensors[STRUCTURE])
        if structure[: self.states_size] != saved.data[STRUCTURE][:states_size]:
            return False
        for name in self.state_names:
            values, entry = self.tensors[name].cpu().contiguous(), self.entries[name]
            if digest_of(entry, bytes_of(values)) != digest_of(entry, saved.data[name]):
                return False
        return True


class Packer:
    """Packs one `State`'s snapshots. Construct it before the objects are restored."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.originals = Originals(objects)
        self.hyperparameters: dict[str, Any] | None = None  # for the `Extras`
        self._defined_in_main = set(vars(sys.modules["__main__"]))
        self.buffer_names = {
            f"{name}.{key}"
            for name, module in stateful.modules_among(objects).items()
            for key, _ in module.named_buffers(remove_duplicate=False)
        }
        self._checked: set[object] = set()  # the classes and functions known to unpickle
        self._shard_starts: dict[object, list[int]] = {}
        self._meshes: dict[int, tuple[Any, tuple[str, bytes]]] = {}  # by id

    def pack(self, objects: Mapping[str, Any]) -> Packed:
        """Raise `TypeError` for what could not be restored. The rank's own GPU must be current."""
        # Modules come first, so that a view of a parameter is restored as a view of the live one.
        names = [*stateful.modules_among(objects), *objects]
        states = {name: stateful.state_of(objects[name]) for name in dict.fromkeys(names)}
        try:
            pickler = self._pickle(objects, states)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise TypeError(
                f"{self._unpicklable(objects, states)} holds something that cannot be restored: "
                f"{last_line(error).rstrip('.')}. Leave that out of its state, or make it "
                "picklable."
            ) from error
        states_size, state_names = pickler.file.tell(), list(pickler.tensors)
        found = dict(pickler.originals)
        self.originals.keep_only({*found, *pickler.filled_directly})
        kinds = optimizers.kinds_in(objects)
        pickler.dump(tuple(Extras(generators.get_states(), found, kinds, self.hyperparameters)))
        pickler.add(STRUCTURE, torch.frombuffer(pickler.file.getbuffer(), dtype=torch.uint8))
        return Packed(pickler.tensors, pickler.entries, states_size, state_names)

    def start_of_shard(self, whole: Any) -> list[int]:
        key = id(whole.device_mesh), whole.placements, whole.shape
        if key not in self._shard_starts:
            start, _ = sharding.shard_of(whole.shape, whole.device_mesh, whole.placements)
            self._shard_starts[key] = start
        return self._shard_starts[key]

    def saved_mesh(self, mesh: Any) -> tuple[str, bytes]:
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = mesh, (sharding.digest_of_ranks(mesh), pickle.dumps(mesh))
        return self._meshes[id(mesh)][1]

    def _pickle(self, objects: Mapping[str, Any], states: dict[str, Any]) -> "_Pickler":
        pickler = _Pickler(self, objects, states)
        pickler.dump((states,))
        if new := pickler.definitions - self._checked:
            self._check_that_it_unpickles(pickler, new)
            self._checked |= new
        return pickler

    def _check_that_it_unpickles(self, pickler: "_Pickler", definitions: set[Any]) -> None:
        """Raise now if the state cannot be unpickled. After a fault, the work would be lost."""
        for definition in definitions:
            name = definition.__qualname__.partition(".")[0]
            if definition.__module__ == "__main__" and name not in self._defined_in_main:
                raise TypeError(
                    f"the script defines {name} only after the state is restored. Move that "
                    "definition up"
                )
        if any(str(d.__module__).partition(".")[0] not in _TRUSTED_PACKAGES for d in definitions):
            try:
                with generators.preserved():
                    Unpickler(pickler.file.getvalue(), lambda f: pickler.referenced[f[0]]).load()
            except Exception as error:
                raise TypeError(f"it is pickled, but unpickling raises {error!r}") from error

    def _unpicklable(self, objects: Mapping[str, Any], states: dict[str, Any]) -> str:
        for name, state in states.items():
            try:
                self._pickle(objects, {name: state})
            except Exception:
                return name
        return "the state"


class _Pickler(pickle.Pickler):
    def __init__(self, packer: Packer, objects: Mapping[str, Any], states: dict[str, Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.tensors: dict[str, torch.Tensor] = {}
        self.entries: dict[str, Entry] = {}
        self.referenced: dict[str, Any] = {}  # what each reference stands for, by its name
        self.definitions: set[object] = set()  # the classes and functions that are pickled by name
        self.originals: dict[Place, Any] = {}
        self.filled_directly: set[Place] = set()  # the originals that are dense tensors
        self._packer, self._objects, self._places = packer, objects, packer.originals.places
        self._paths = {id(tensor): path for path, tensor in stateful.named_tensors(states)}
        self._first_names: dict[object, str] = {}  # of each tensor by its id, and of each storage
        self._wrapped: dict[int, _Fields] = {}  # inner tensors that are stored already, as shards

    def persistent_id(self, obj: Any) -> object:
        """Return the fields of a `Reference`, or None to have `obj` pickled."""
        if type(obj) in _SCALARS:
            return None
        if id(obj) in self._wrapped:
            return self._wrapped.pop(id(obj))
        place = self._places.get(id(obj))
        if isinstance(obj, torch.Tensor) and (is_dense(obj) or sharding.is_dtensor(obj)):
            if place:
                self.filled_directly.add(place)
            return self._refer_to_tensor(obj, place)
        if isinstance(obj, _STORAGES):
            return self._refer_to_storage(obj)
        if place:
            self.originals[place] = obj
        if isinstance(obj, (type, FunctionType)):
            self.definitions.add(obj)
        return None

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.tensors[name], self.entries[name] = tensor, entry_of(tensor)

    def _refer_to_tensor(self, tensor: Any, place: Place | None) -> _Fields:
        name = self._name_for(tensor)
        details: dict[str, Any] = {"requires_grad": tensor.requires_grad}
        if (first := self._first_names.setdefault(id(tensor), name)) != name:
            details["same_as"] = first
        is_in_a_module = False
        if isinstance(tensor, torch.nn.Parameter):
            details["is_parameter"] = True
            is_in_a_module = id(tensor) in self._parameter_places
            place = place or self._parameter_places.get(id(tensor))
        if place:
            details["original"] = place
        if name in self._packer.buffer_names:
            details["is_buffer"] = True
        if sharding.is_dtensor(tensor):
            return self._refer_to_shard(name, tensor, details)
        if vars(tensor) and not is_in_a_module:
            details["attributes"] = dict(vars(tensor))
        return name, _device_of(tensor), None, details | self._store(name, tensor)

    def _refer_to_shard(self, name: str, whole: Any, details: dict[str, Any]) -> _Fields:
        local = sharding.local_of(whole)
        values: torch.Tensor | None = local
        details["mesh"] = self._packer.saved_mesh(whole.device_mesh)
        start = self._packer.start_of_shard(whole)
        if not is_dense(local):
            details["subclass"], values = local, _wrapped_values(local)
        if values is None:
            details["start"] = start
        else:
            details |= (stored := self._store(name, values))
            self.entries[name] = self.entries[name]._replace(whole=list(whole.shape), start=start)
            if values is not local:
                inner = {"requires_grad": values.requires_grad, **stored}
                self._wrapped[id(values)] = name, _device_of(values), None, inner
        return name, _device_of(local), sharding.sharding_of(whole), details

    def _refer_to_storage(self, storage: Any) -> _Fields:
        is_typed = isinstance(storage, torch.TypedStorage)
        untyped = storage._untyped_storage if is_typed else storage  # `untyped()` would warn.
        as_bytes = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
        dtype = storage.dtype if is_typed else torch.uint8
        name = self._name_for(as_storage(as_bytes, dtype))
        details = {"requires_grad": False, "storage_of": dtype}
        return name, _device_of(as_bytes), None, details | self._store(name, as_bytes)

    def _store(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        """Add a tensor's values to the snapshot, and return the fields that describe its layout."""
        self.add(name, tensor.detach())
        layout = layout_of(tensor)
        address = tensor.device, tensor.untyped_storage().data_ptr(), layout[2]
        first = self._first_names.setdefault(address, name) if layout[2] else name
        return {"layout": layout, "storage": first}

    def _name_for(self, obj: object) -> str:
        name = self._paths.get(id(obj), "tensor")
        if name in self.referenced or name == STRUCTURE:
            name = f"{name}#{len(self.referenced)}"
        self.referenced[name] = obj
        return name

    @cached_property
    def _parameter_places(self) -> dict[int, Place]:
        return {id(p): place for place, p in parameters_by_place(self._objects).items()}


def _wrapped_values(subclass: Any) -> torch.Tensor | None:
    """Return the inner tensor of a subclass that has its shape and type, if there is just one.

    That tensor is stored as the shard, so that other programs, and another number of ranks, can
    read the weights that such a subclass only wraps.
    """
    names = subclass.__tensor_flatten__()[0] if hasattr(subclass, "__tensor_flatten__") else ()
    inner = (getattr(subclass, name) for name in names)
    alike = [t for t in inner if (t.shape, t.dtype) == (subclass.shape, subclass.dtype)]
    return alike[0] if len(alike) == 1 and is_dense(alike[0]) else None


def _device_of(tensor: torch.Tensor) -> str:
    """Name a tensor's device. The rank's own GPU gets no index, as a restart may change it."""
    is_another_gpu = tensor.is_cuda and tensor.device.index != torch.cuda.current_device()
    return str(tensor.device) if is_another_gpu else tensor.device.type
