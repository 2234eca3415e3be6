"""Restores a checkpoint on another number of ranks than saved it.

Sharded tensors are resharded to match this job's objects. State that was the same on all ranks is
restored too. State that differed from rank to rank has no meaning for other ranks: it keeps its
fresh value if it is a random generator or is named in `reset`. Otherwise the restore is refused.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.differences import refuse_to_reset
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError
from elastic_agent.runtime.checkpoints.resized import Resized
from elastic_agent.runtime.checkpoints.structure import STRUCTURE, Reference
from elastic_agent.runtime.state import generators, sharding, stateful
from elastic_agent.runtime.state.loading import set_states, unpickle
from elastic_agent.runtime.state.originals import Originals
from elastic_agent.runtime.state.tensor_builder import TensorBuilder


class Resharded:
    """The constructor reads all that this rank needs. Only `load` changes the objects."""

    def __init__(
        self, checkpoint: Checkpoint, step: int, objects: Mapping[str, Any], reset: Collection[str]
    ) -> None:
        self._checkpoint, self._objects, self._first = checkpoint, objects, checkpoint.part(0)
        self.size, self._step = checkpoint.size, step
        self._saved = Resized(checkpoint)
        self._meshes = sharding.Meshes(objects)
        states = {name: stateful.state_of(obj) for name, obj in objects.items()}
        self._live = dict(stateful.named_tensors(states))
        self._differing = {name: self._saved.differing_keys(name) for name in self._first.structure}
        # Loaders count as differing: the same batch count means other samples on other ranks.
        self._differing |= {name: [""] for name, obj in objects.items() if stateful.is_loader(obj)}
        self._refuse_unless_shards_can_be_joined()
        refuse_to_reset(self.size, list(self._must_be_named()), reset)
        self._structure = self._first.read(STRUCTURE)
        # By name: this rank's values of each tensor, and the fields that its reference has now.
        self._cuts: dict[str, tuple[torch.Tensor, dict[str, Any]]] = {}
        self.extras = unpickle(self._structure, self._read, objects, step)[1]

    def load(self, originals: Originals) -> list[str]:
        """Load the objects. Return the names of the per-rank state that was reset instead."""
        originals = originals.outside_of(self._differing)
        builder = TensorBuilder(self._objects, originals.by_place, may_keep_values=True)

        def tensor_for(reference: Reference) -> Any:
            values, fields = self._cuts[reference.name]
            return builder.build(replace(reference, **fields), values)

        states, extras = unpickle(self._structure, tensor_for, self._objects, self._step)
        reset, objects = ["the global random generators"], dict(self._objects)
        for name, obj in self._objects.items():
            state, differing = states[name], self._differing[name]
            if isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
                reset += [f"{name}.{key} (to rank 0's)" for key in differing]
            elif stateful.is_plain_dict(obj):
                states[name] = {key: value for key, value in state.items() if key not in differing}
                states[name] |= {key: obj[key] for key in differing if key in obj}
                reset += [f"{name}[{key!r}]" for key in differing]
            elif differing:
                reset.append(name)
                del objects[name]
        set_states(objects, states, extras, originals, has_strides=False)
        return reset

    def _must_be_named(self) -> Iterator[str]:
        for name, obj in self._objects.items():
            differing = self._differing.get(name, ())
            if stateful.is_plain_dict(obj):
                keys = (key for key in differing if not generators.is_generator(obj.get(key)))
                yield from (f"{name}.{key}" for key in keys)
            elif differing and not isinstance(obj, torch.nn.Module | torch.Generator):
                yield name

    def _refuse_unless_shards_can_be_joined(self) -> None:
        for name, obj in self._objects.items():
            essential = {"state"} if isinstance(obj, torch.optim.Optimizer) else set()
            if isinstance(obj, torch.nn.Module):
                essential = {key for key, _ in obj.named_parameters(remove_duplicate=False)}
            if keys := [key for key in self._differing.get(name, ()) if key in essential]:
                raise MismatchError(
                    f"{self._checkpoint.folder} was saved by {self.size} ranks, on which "
                    f"{name}.{keys[0]} differed and was no DTensor, so it cannot be resharded. "
                    f"Run {self.size} ranks, or use another checkpoint_dir."
                )

    def _read(self, reference: Reference) -> Any:
        """Read and keep this rank's values of a tensor, and return them as a plain tensor."""
        if not reference.is_stored:
            raise MismatchError(
                f"{self._checkpoint.folder} has {reference.name} as shards of a tensor subclass, "
                f"which cannot be resharded. Run {self.size} ranks, or use another checkpoint_dir."
            )
        values, _ = self._cuts[reference.name] = self._cut(reference)
        plain = Reference(
            reference.name, "cpu", None, requires_grad=False, storage_of=reference.storage_of
        )
        return TensorBuilder({}, {}, may_keep_values=True).build(plain, values)

    def _cut(self, reference: Reference) -> tuple[torch.Tensor, dict[str, Any]]:
        whole = self._saved.tensor(reference.name)
        shape = torch.Size(whole.first.whole)
        like = next((t for t in self._counterparts(reference.name) if t.shape == shape), None)
        device = reference.device if torch.cuda.is_available() else "cpu"
        mesh = placements = None
        if like is not None and sharding.is_dtensor(like):
            mesh, placements = like.device_mesh, like.placements
            device = sharding.local_of(like).device.type
        elif like is None and reference.sharding:
            (_, names, sizes), placements, _, _ = reference.sharding
            mesh = self._meshes.find(lambda m: (m.mesh_dim_names, m.ndim) == (names, len(sizes)))
        if mesh is None and not whole.first.entry.whole:
            return whole.read(), {"device": device}
        fields: dict[str, Any] = dict.fromkeys(("layout", "subclass", "sharding", "mesh"))
        if mesh is None:
            return whole.read(), fields | {"device": device}
        stride = torch.empty(shape, device="meta").stride()
        return whole.read(*sharding.shard_of(shape, mesh, placements)), fields | {
            "device": device,
            "sharding": (sharding.describe(mesh), placements, tuple(shape), stride),
            "mesh": (sharding.digest_of_ranks(mesh), b""),
        }

    def _counterparts(self, name: str) -> Iterator[Any]:
        """Yield this job's tensors that may show how to shard the saved tensor `name`."""
        if name in self._live:
            yield self._live[name]
        # A new optimizer has no state yet. State of a parameter's shape is sharded like it.
        match self._first.paths.get(name):
            case (str(owner), "state", str(index), *rest) if index.isdigit() and rest != ["step"]:
                groups = getattr(self._objects.get(owner), "param_groups", ())
                yield from [p for group in groups for p in group["params"]][int(index) :][:1]
