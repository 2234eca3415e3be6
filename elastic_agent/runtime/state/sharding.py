"""DTensors: how one is sharded, and how to make one from a rank's shard.

The uses of DTensor's private names are all in this module.
"""

import importlib
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from elastic_agent.runtime.state import stateful


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor as it is."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def shard_in(whole: Any) -> torch.Tensor:
    """Like `local_of`, but quicker, for what is known to be a DTensor."""
    local: torch.Tensor = whole._local_tensor
    return local


def describe(mesh: Any) -> object:
    return mesh.device_type, mesh.mesh_dim_names, tuple(mesh.shape)


def digest_of_ranks(mesh: Any) -> str:
    """Tells apart two meshes with one description, such as a row and a column of a square."""
    return xxhash.xxh3_64_hexdigest(repr(mesh.mesh.tolist()).encode())


def sharding_of(tensor: Any) -> tuple[Any, ...] | None:
    """Describe a DTensor for a snapshot. The mesh is left out, as it has this round's groups."""
    if not is_dtensor(tensor):
        return None
    return describe(tensor.device_mesh), tensor.placements, tuple(tensor.shape), tensor.stride()


def key_of(whole: Any) -> object:
    """Return a key for a DTensor's sharding. It has the mesh's id, so keep the mesh alive."""
    spec = whole._spec
    placements = spec.placements
    # Include the placements' types: some versions of torch find a strided and a plain shard equal.
    return id(spec.mesh), placements, whole.shape, whole.stride(), *map(type, placements)


def has_constant_placements(whole: Any) -> bool:
    """False if a placement may have contents that change, as a partial one may hold a mask."""
    return all(
        type(placement).__module__.startswith("torch.") and not placement.is_partial()
        for placement in whole.placements
    )


def shard_of(shape: Any, mesh: Any, placements: Any) -> tuple[list[int], list[int]]:
    """Return where this rank's shard of such a tensor starts, and its shape."""
    utils = importlib.import_module("torch.distributed.tensor._utils")
    local_shape, start = utils.compute_local_shape_and_global_offset(shape, mesh, placements)
    return list(start), list(local_shape)


def from_shard(local: torch.Tensor, mesh: Any, sharding: tuple[Any, ...]) -> torch.Tensor:
    """Make a DTensor whose shard stays where it is.

    `DTensor.from_local` would move the shard to the mesh's device, which under FSDP2's CPU offload
    has no room for it.
    """
    _, placements, shape, stride = sharding
    dtensor = importlib.import_module("torch.distributed.tensor").DTensor
    placeholder = torch.empty(local.shape, dtype=local.dtype, device="meta")
    like = dtensor.from_local(placeholder, mesh, placements, shape=torch.Size(shape), stride=stride)
    made: torch.Tensor = dtensor(local, like._spec, requires_grad=False)
    return made


class Meshes:
    """Finds this round's device meshes in the objects, searching no more of them than needed."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._unasked = sorted(objects.values(), key=lambda o: isinstance(o, torch.nn.Module))
        self._found: dict[int, Any] = {}
        self._matches: dict[object, Any] = {}

    def find(self, is_wanted: Callable[[Any], bool]) -> Any:
        return next(filter(is_wanted, self._all()), None)

    def matching(self, description: object, saved: tuple[str, bytes] | None) -> Any:
        """Return the mesh for a saved DTensor. `saved` is as in `Reference.mesh`."""

        def is_wanted(mesh: Any) -> bool:
            is_alike = describe(mesh) == description
            return is_alike and (not saved or digest_of_ranks(mesh) == saved[0])

        if (key := (description, saved)) not in self._matches:
            mesh = self.find(is_wanted)
            if mesh is None and saved is None:
                raise ValueError(
                    "the state is sharded, and the model is not sharded in the same way."
                )
            # As after `torch.load`, an unpickled mesh finds its process groups by their names.
            self._matches[key] = pickle.loads(saved[1]) if mesh is None and saved else mesh
        return self._matches[key]

    def _all(self) -> Iterator[Any]:
        yield from list(self._found.values())
        while self._unasked:
            obj = self._unasked.pop()
            is_optimizer = isinstance(obj, torch.optim.Optimizer)
            held = obj.param_groups if is_optimizer else stateful.state_of(obj)
            meshes = (t.device_mesh for _, t in stateful.named_tensors(held) if is_dtensor(t))
            new = {id(mesh): mesh for mesh in meshes}
            self._found |= new
            yield from new.values()
