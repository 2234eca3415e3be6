"""Restores a checkpoint on another number of ranks than saved it.

Sharded tensors are cut anew, as this job's objects are sharded. What was the same on all ranks is
restored too. What differed from rank to rank has no meaning for other ranks, and stays as it is.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.merged import WholeTensor, merge
from elastic_agent.runtime.checkpoints.outline import SKELETON, Reference, leaves
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError, Part
from elastic_agent.runtime.state import objects, sharding
from elastic_agent.runtime.state.loading import set_states, unpickle
from elastic_agent.runtime.state.originals import Originals
from elastic_agent.runtime.state.tensor_builder import TensorBuilder


class Resharded:
    """Making one reads all that this rank needs, and changes no object yet."""

    def __init__(self, checkpoint: Checkpoint, step: int, things: Mapping[str, Any]) -> None:
        self._checkpoint, self._things, self._first = checkpoint, things, checkpoint.part(0)
        self.size, self._step = checkpoint.size, step
        self._tensors = merge(checkpoint)
        self._meshes = sharding.Meshes(things)
        self._live = dict(
            objects.named_tensors({n: objects.state_of(t) for n, t in things.items()})
        )
        self._differing = {name: self._differences(name) for name in self._first.outline}
        self._refuse_unless_shards_can_be_joined()
        self._skeleton = self._first.read(SKELETON)
        # By name: this rank's values of each tensor, and the fields that its reference has now.
        self._cuts: dict[str, tuple[torch.Tensor, dict[str, Any]]] = {}
        unpickle(self._skeleton, self._read, things, step)

    def load(self, originals: Originals) -> list[str]:
        """Return what was each rank's own, and so is reset."""
        originals = originals.outside_of(self._differing)
        builder = TensorBuilder(self._things, originals.by_place, may_keep_values=True)

        def tensor_for(reference: Reference) -> Any:
            values, fields = self._cuts[reference.name]
            return builder.build(replace(reference, **fields), values)

        states, extras = unpickle(self._skeleton, tensor_for, self._things, self._step)
        reset, things = ["the global random generators"], dict(self._things)
        for name, thing in self._things.items():
            state, differing = states[name], self._differing[name]
            if isinstance(thing, torch.nn.Module | torch.optim.Optimizer):
                reset += [f"{name}.{key} (to rank 0's)" for key in differing]
            elif objects.is_plain_dict(thing):
                states[name] = {key: value for key, value in state.items() if key not in differing}
                states[name] |= {key: thing[key] for key in differing if key in thing}
                reset += [f"{name}[{key!r}]" for key in differing]
            elif differing:
                reset.append(name)
                del things[name]
        set_states(things, states, extras, originals, has_strides=False)
        return reset

    def _differences(self, name: str) -> list[Any]:
        """The keys of an object's state whose values are not the same on all ranks."""
        parts = map(self._checkpoint.part, range(self._checkpoint.size))
        first, *others = (self._contents(part, name) for part in parts)
        keys = dict.fromkeys(key for contents in (first, *others) for key in contents)
        return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]

    def _contents(self, part: Part, name: str) -> dict[Any, str]:
        def content(leaf: object) -> object:
            if not isinstance(leaf, Reference):
                return leaf
            is_whole = leaf.sharding and not self._whole(part, leaf).others
            return "sharded" if is_whole else part.digests[leaf.name]

        def describe(value: object) -> str:
            text = repr([(path, content(leaf)) for path, leaf in leaves(value)])
            # A tensor inside an object of the script's own shows in that text by its name alone.
            return text + "".join(part.digests[n] for n in unlisted if repr(n) in text)

        unlisted = [n for n in part.entries if n not in part.paths]
        state = part.outline.get(name)
        items = state.items() if isinstance(state, Mapping) else [("", state)]
        return {key: describe(value) for key, value in items}

    def _refuse_unless_shards_can_be_joined(self) -> None:
        for name, thing in self._things.items():
            essential = {"state"} if isinstance(thing, torch.optim.Optimizer) else set()
            if isinstance(thing, torch.nn.Module):
                essential = {key for key, _ in thing.named_parameters(remove_duplicate=False)}
            if keys := [key for key in self._differing.get(name, ()) if key in essential]:
                size = self._checkpoint.size
                raise MismatchError(
                    f"{self._checkpoint.folder} was saved by {size} ranks, on which "
                    f"{name}.{keys[0]} differed and was no DTensor, so it cannot be cut anew. "
                    f"Run {size} ranks, or use another checkpoint_dir."
                )

    def _whole(self, part: Part, reference: Reference) -> WholeTensor:
        return self._tensors[part.paths.get(reference.name, reference.name)]

    def _read(self, reference: Reference) -> Any:
        """Read this rank's values of a tensor, and return them as a plain one."""
        if not reference.is_stored:
            raise MismatchError(
                f"{self._checkpoint.folder} has {reference.name} as shards of a tensor subclass, "
                f"which cannot be cut anew. Run {self.size} ranks, or use another checkpoint_dir."
            )
        values, _ = self._cuts[reference.name] = self._cut(reference)
        plain = Reference(
            reference.name, "cpu", None, requires_grad=False, storage_of=reference.storage_of
        )
        return TensorBuilder({}, {}, may_keep_values=True).build(plain, values)

    def _cut(self, reference: Reference) -> tuple[torch.Tensor, dict[str, Any]]:
        whole = self._whole(self._first, reference)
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
        """This job's tensors that may show how the saved one of that name is to be sharded."""
        if name in self._live:
            yield self._live[name]
        # A new optimizer has no state yet. What has a parameter's shape is sharded as that is.
        match self._first.paths.get(name):
            case (str(owner), "state", str(index), *rest) if index.isdigit() and rest != ["step"]:
                groups = getattr(self._things.get(owner), "param_groups", ())
                yield from [p for group in groups for p in group["params"]][int(index) :][:1]
