"""Puts one rank's snapshot back into the script's objects. Only here is its skeleton unpickled."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.outline import SKELETON, Reference
from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.state import objects


def load(
    things: Mapping[str, Any], step: int, tensors: Mapping[str, torch.Tensor], *, is_shared: bool
) -> None:
    """The rank's own GPU must be current. No object may keep one of `tensors` that `is_shared`."""
    modules = {name: t for name, t in things.items() if isinstance(t, torch.nn.Module)}
    live = dict(objects.named_tensors({name: m.state_dict() for name, m in modules.items()}))
    meshes = Meshes(things)

    def tensor_for(reference: Reference) -> torch.Tensor:
        saved = tensors[reference.name]
        # Copying straight into a module's own tensor saves a second copy, in newly mapped memory.
        if (place := _place_in(live.get(reference.name), reference, saved)) is not None:
            place.copy_(saved)
            tensor: torch.Tensor = live[reference.name]
            return tensor
        local = saved.to(reference.device, copy=is_shared)
        if reference.sharding is None:
            return local
        description, placements, shape, stride = reference.sharding
        if (mesh := meshes.find(lambda other: other == description)) is None:
            raise ValueError("the state is sharded, and the model is not sharded in the same way.")
        return torch.distributed.tensor.DTensor.from_local(
            local, mesh, placements, shape=torch.Size(shape), stride=stride
        )

    state, generators = unpickle(tensors[SKELETON], tensor_for, things, step)
    for name, thing in things.items():
        objects.set_state(thing, state[name])
    objects.set_generators(generators)


def unpickle(
    skeleton: torch.Tensor,
    tensor_for: Callable[[Reference], torch.Tensor],
    things: Mapping[str, Any],
    step: int,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the objects' states by name, and the global generators'."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> torch.Tensor:
            return tensor_for(Reference(*reference))

    state, generators = Unpickler(io.BytesIO(bytes_of(skeleton))).load()
    if missing := things.keys() - state.keys():
        raise MismatchError(
            f"the state of step {step} has {', '.join(state)}, but no {missing.pop()}. "
            "Give restore() the names that it had then, or use another checkpoint_dir."
        )
    return state, generators


class Meshes:
    """This round's device meshes. The objects are asked for them only as far as is needed."""

    def __init__(self, things: Mapping[str, Any]) -> None:
        self._unasked = sorted(things.values(), key=lambda t: isinstance(t, torch.nn.Module))
        self._found: dict[Any, Any] = {}  # by their descriptions

    def find(self, is_wanted: Callable[[Any], bool]) -> Any:
        while True:
            for description, mesh in self._found.items():
                if is_wanted(description):
                    return mesh
            if not self._unasked:
                return None
            for _, tensor in objects.named_tensors(objects.state_of(self._unasked.pop())):
                if objects.is_dtensor(tensor):
                    self._found[objects.describe(tensor.device_mesh)] = tensor.device_mesh


def _place_in(live: Any, reference: Reference, saved: torch.Tensor) -> torch.Tensor | None:
    """The memory of a module's tensor, if that is laid out as the saved one was."""
    if objects.sharding_of(live) != reference.sharding:
        return None
    local = live.to_local() if reference.sharding else live
    if type(local) is not torch.Tensor or local.layout != torch.strided:
        return None
    is_alike = (local.shape, local.dtype) == (saved.shape, saved.dtype)
    fits = is_alike and local.device.type == reference.device and local.is_contiguous()
    return local.detach() if fits else None
