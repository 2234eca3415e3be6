"""Splits the script's objects into their dense tensors and a structure: everything else.

The structure is two pickles, one after the other: the objects' states, and then the `Extras`. In
both, each dense tensor is a `Reference`. Any other kind of tensor pickles itself as it does for
`torch.save`, and the tensors or storages inside it become references in their turn. Zeros follow
the pickles, so that the structure keeps its size from one snapshot to the next.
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
from elastic_agent.runtime.checkpoints.tensors import as_storage, bytes_of, entry_of, is_dense
from elastic_agent.runtime.errors import last_line
from elastic_agent.runtime.snapshots.buffer import Entry, digest_of
from elastic_agent.runtime.snapshots.buffers import Snapshot
from elastic_agent.runtime.state import generators, optimizers, sharding, stateful
from elastic_agent.runtime.state.originals import Originals, Place, parameters_by_place
from elastic_agent.runtime.state.references import Descriptions, Fields, Preamble, Traits, Values
from elastic_agent.runtime.state.stateful import SCALARS

# Objects from these packages are known to unpickle, so they are not tested.
_TRUSTED_PACKAGES = ("builtins", "collections", "numpy", "torch")
_CONTAINERS = frozenset((dict, list, tuple))
_STORAGES = (torch.UntypedStorage, torch.TypedStorage)
_PADDING = 4096  # The structure's size is a multiple of this.


class Extras(NamedTuple):
    """What a snapshot has beside the objects' states."""

    generators: dict[str, Any]
    originals: dict[Place, Any]  # the originals in the states, except dense tensors
    parameter_kinds: dict[str, list[str]]  # of each optimizer; see `optimizers.parameter_kinds`
    hyperparameters: dict[str, Any] | None = None  # `Hyperparameters.record`, from format 4 on


@dataclass
class Packed:
    tensors: dict[str, torch.Tensor]  # aliases of the script's own, and the structure as bytes
    entries: dict[str, Entry]  # An unchanged tensor has the same object as in the last snapshot.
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
        buffer_names = {
            f"{name}.{key}"
            for name, module in stateful.modules_among(objects).items()
            for key, _ in module.named_buffers(remove_duplicate=False)
        }
        self._checked: set[object] = set()  # the classes and functions known to unpickle
        self._descriptions, self._preamble = Descriptions(buffer_names), Preamble()
        self._structure_entry = Entry(str(torch.uint8), [0], 0)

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
        self._descriptions.keep_only(pickler.referenced)
        pickler.tensors[STRUCTURE] = self._padded(pickler.file)
        pickler.entries[STRUCTURE] = self._structure_entry
        return Packed(pickler.tensors, pickler.entries, states_size, state_names)

    def _padded(self, file: io.BytesIO) -> torch.Tensor:
        """Return the structure, which is at least as large as the last."""
        length, last_size = file.tell(), self._structure_entry.size
        file.write(bytes(max(last_size - length, -length % _PADDING)))
        structure = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        if file.tell() != last_size:
            self._structure_entry = entry_of(structure)
        return structure

    def _pickle(self, objects: Mapping[str, Any], states: dict[str, Any]) -> "_Pickler":
        def dump() -> _Pickler:
            pickler = _Pickler(objects, states, self.originals.places, self._descriptions)
            self._preamble.begin(pickler, pickler.file)
            pickler.dump((states,))
            return pickler

        pickler = dump()
        if not self._preamble.has_exactly(pickler.constant_references):
            # A pickle with the old preamble is valid, but equal states must give equal bytes.
            self._preamble = Preamble(pickler.constant_references)
            pickler = dump()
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
    def __init__(
        self,
        objects: Mapping[str, Any],
        states: dict[str, Any],
        places: Mapping[int, Place],
        descriptions: Descriptions,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.tensors: dict[str, torch.Tensor] = {}
        self.entries: dict[str, Entry] = {}
        self.referenced: dict[str, Any] = {}  # what each reference stands for, by its name
        self.constant_references: list[Fields] = []  # those that a `Preamble` may have
        self.definitions: set[object] = set()  # the classes and functions that are pickled by name
        self.originals: dict[Place, Any] = {}
        self.filled_directly: set[Place] = set()  # the originals that are dense tensors
        self._objects, self._places, self._descriptions = objects, places, descriptions
        self._paths = {id(tensor): path for path, tensor in stateful.named_tensors(states)}
        self._first_names: dict[object, str] = {}  # of each tensor by its id, and of each storage
        self._device_names: dict[torch.device, str] = {}
        self._wrapped: dict[int, Fields] = {}  # inner tensors that are stored already, as shards

    def persistent_id(self, obj: Any) -> object:
        """Return the fields of a `Reference`, or None to have `obj` pickled."""
        if (kind := type(obj)) in SCALARS:
            return None
        place = self._places.get(id(obj))
        if kind in _CONTAINERS:
            pass
        elif isinstance(obj, torch.Tensor):
            if id(obj) in self._wrapped:
                return self._wrapped.pop(id(obj))
            if is_dense(obj):
                return self._refer_to_tensor(obj, place, is_sharded=False)
            if sharding.is_dtensor(obj):
                return self._refer_to_tensor(obj, place, is_sharded=True)
        elif isinstance(obj, _STORAGES):
            return self._refer_to_storage(obj)
        elif isinstance(obj, (type, FunctionType)):
            self.definitions.add(obj)
        if place:
            self.originals[place] = obj
        return None

    def _refer_to_tensor(self, tensor: Any, place: Place | None, *, is_sharded: bool) -> Fields:
        name, attributes = self._name_for(tensor), tensor.__dict__
        first = self._first_names.setdefault(id(tensor), name)
        if place:
            self.filled_directly.add(place)
        # `isinstance` is slow here. Another class counts as a parameter only by an attribute.
        may_be_parameter = bool(attributes) or issubclass(type(tensor), torch.nn.Parameter)
        is_parameter = may_be_parameter and isinstance(tensor, torch.nn.Parameter)
        place_in_a_module = self._parameter_places.get(id(tensor)) if is_parameter else None
        stored = local = sharding.shard_in(tensor) if is_sharded else tensor
        if is_sharded and not is_dense(local):
            stored = _wrapped_values(local)
        shard = self._descriptions.number_of_shard(tensor) if is_sharded else None
        traits = (
            self._name_of_device(local.device),
            tensor.requires_grad,
            is_parameter,
            first,
            place or place_in_a_module,
            None if stored is None else self._store(name, stored),
            shard,
        )
        fields = self._describe(name, traits)
        if stored is not local:
            if stored is not None:
                inner = {key: fields[3][key] for key in ("layout", "storage")}
                inner["requires_grad"] = stored.requires_grad
                self._wrapped[id(stored)] = name, self._name_of_device(stored.device), None, inner
            fields = _with_details(fields, subclass=local)
        elif attributes and not (is_sharded or place_in_a_module):
            fields = _with_details(fields, attributes=dict(attributes))
        elif shard is None or self._descriptions.has_constant_placements(shard):
            self.constant_references.append(fields)
        return fields

    def _refer_to_storage(self, storage: Any) -> Fields:
        is_typed = isinstance(storage, torch.TypedStorage)
        untyped = storage._untyped_storage if is_typed else storage  # `untyped()` would warn.
        as_bytes = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
        dtype = storage.dtype if is_typed else torch.uint8
        name = self._name_for(as_storage(as_bytes, dtype))
        device, values = self._name_of_device(as_bytes.device), self._store(name, as_bytes)
        fields = self._describe(name, (device, False, False, name, None, values, None))
        return _with_details(fields, storage_of=dtype)

    def _store(self, name: str, tensor: torch.Tensor) -> Values:
        """Add a tensor's values to the snapshot, and return their traits."""
        self.tensors[name] = tensor.detach()
        storage = tensor.untyped_storage()
        first, size = name, storage.nbytes()
        if size:
            first = self._first_names.setdefault((tensor.device, storage.data_ptr(), size), name)
        offset: Any = tensor.storage_offset()
        return tensor.dtype, tensor.shape, (tensor.stride(), offset, size), first

    def _describe(self, name: str, traits: Traits) -> Fields:
        _, fields, entry = self._descriptions.get(name, traits)
        if entry:
            self.entries[name] = entry
        return fields

    def _name_of_device(self, device: torch.device) -> str:
        """The rank's own GPU gets no index, as a restart may change it."""
        if (name := self._device_names.get(device)) is None:
            is_another_gpu = device.type == "cuda" and device.index != torch.cuda.current_device()
            name = self._device_names[device] = str(device) if is_another_gpu else device.type
        return name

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


def _with_details(fields: Fields, **details: object) -> Fields:
    """Add fields that have to be pickled anew for each snapshot."""
    return *fields[:3], fields[3] | details
