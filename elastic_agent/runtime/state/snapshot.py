"""A copy, in host memory, of the state of one rank at one step. It is never changed."""

import ctypes
import importlib
import io
import pickle
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from elastic_agent.runtime.state.devices import to_host

SKELETON = "skeleton"  # the pickle of all that is not a tensor, as a tensor of bytes


@dataclass(frozen=True)
class Snapshot:
    rank: int
    step: int
    tensors: Mapping[str, torch.Tensor]
    digests: Mapping[str, str]  # Equal ones show which tensors other ranks have too.


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """View a contiguous tensor in host memory as bytes. The caller must keep the tensor alive."""
    size = tensor.numel() * tensor.element_size()
    array = (ctypes.c_ubyte * size).from_address(tensor.data_ptr()) if size else bytearray()
    return memoryview(array).cast("B")


def digest_of(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(bytes_of(tensor))}"


class Draft:
    """A snapshot whose tensors may still be on the GPU.

    Making one does not wait for the device. `finish` does, and may be called from any thread. The
    rank's own GPU must be current when it is made, as that one's random generator is taken.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        state = {name: _state_of(thing) for name, thing in objects.items()}
        self._names = {id(tensor): name for name, tensor in _named_tensors(state)}
        self._tensors: dict[str, torch.Tensor] = {}
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.take = self._take
        pickler.dump((state, _generators()))
        del pickler.take
        self._tensors[SKELETON] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        devices = {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}
        self._copied = [torch.cuda.current_stream(device).record_event() for device in devices]

    def finish(self, rank: int, step: int) -> Snapshot:
        """When this returns, all the device's work behind the snapshot has ended."""
        for event in self._copied:
            with torch.cuda.device(event.device):
                event.synchronize()
        for name, tensor in self._tensors.items():
            self._tensors[name] = to_host(tensor)  # which frees the device's copy
        digests = {name: digest_of(tensor) for name, tensor in self._tensors.items()}
        return Snapshot(rank, step, self._tensors, digests)

    def _take(self, thing: object) -> object:
        if not isinstance(thing, torch.Tensor) or thing.layout != torch.strided:
            return None
        is_sharded = _is_dtensor(thing)
        if not is_sharded and type(thing) not in (torch.Tensor, torch.nn.Parameter):
            # A tensor subclass pickles itself, and its inner tensors come here one by one.
            return None
        name = self._names.get(id(thing), "tensor")
        name = f"{name}#{len(self._tensors)}" if name in self._tensors or name == SKELETON else name
        whole: Any = thing
        local = (whole.to_local() if is_sharded else whole).detach()
        self._tensors[name] = local.clone(memory_format=torch.contiguous_format)
        if not is_sharded:
            return name, local.device.type, None
        layout = (
            _describe(whole.device_mesh),
            whole.placements,
            tuple(whole.shape),
            whole.stride(),
        )
        return name, local.device.type, layout


class _Pickler(pickle.Pickler):
    take: Any

    def persistent_id(self, thing: object) -> object:
        return self.take(thing)


def apply(snapshot: Snapshot, objects: Mapping[str, Any]) -> None:
    """Load it into `objects` and the random generators. The rank's own GPU must be current."""
    meshes: dict[object, Any] = {}

    def mesh_like(description: object) -> Any:
        """Find this round's mesh of that shape. The snapshot's own had the old process groups."""
        for thing in sorted(objects.values(), key=lambda t: not isinstance(t, torch.nn.Module)):
            if description in meshes:
                break
            tensors: list[Any] = [t for _, t in _named_tensors(_state_of(thing)) if _is_dtensor(t)]
            meshes.update({_describe(t.device_mesh): t.device_mesh for t in tensors})
        if description not in meshes:
            raise ValueError("the state is sharded, and the model is not sharded in the same way.")
        return meshes[description]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> torch.Tensor:
            name, device, layout = reference
            local = snapshot.tensors[name].to(device, copy=True)
            if layout is None:
                return local
            mesh, placements, shape, stride = layout
            return torch.distributed.tensor.DTensor.from_local(
                local, mesh_like(mesh), placements, shape=torch.Size(shape), stride=stride
            )

    state, generators = Unpickler(io.BytesIO(bytes_of(snapshot.tensors[SKELETON]))).load()
    if missing := objects.keys() - state.keys():
        raise ValueError(
            f"the state of step {snapshot.step} has {', '.join(state)}, but no {missing.pop()}. "
            "Give restore() the names that it had then, or use another checkpoint_dir."
        )
    for name, thing in objects.items():
        (thing.set_state if isinstance(thing, torch.Generator) else thing.load_state_dict)(
            state[name]
        )
    _set_generators(generators)


def is_stateful(thing: object) -> bool:
    methods = ("state_dict", "load_state_dict")
    return isinstance(thing, torch.Generator) or all(hasattr(thing, name) for name in methods)


def _state_of(thing: Any) -> Any:
    return thing.get_state() if isinstance(thing, torch.Generator) else thing.state_dict()


def _named_tensors(value: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path.removeprefix("."), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _named_tensors(item, f"{path}.{key}")


def _is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _describe(mesh: Any) -> object:
    return mesh.device_type, mesh.mesh_dim_names, tuple(mesh.shape)


def _generators() -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state()
    return states


def _set_generators(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"])
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
