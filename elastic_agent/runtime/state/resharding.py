"""Restores a checkpoint on another number of ranks than saved it.

Sharded tensors are cut anew, as this job's objects are sharded. What was the same on all ranks is
restored too. What differed from rank to rank has no meaning for other ranks, and stays as it is.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.merged import WholeTensor, merge
from elastic_agent.runtime.checkpoints.outline import SKELETON, Reference, leaves
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError, Part
from elastic_agent.runtime.state import objects
from elastic_agent.runtime.state.loading import Meshes, unpickle


class Resharded:
    """Making one reads all that this rank needs, and changes no object yet."""

    def __init__(self, checkpoint: Checkpoint, step: int, things: Mapping[str, Any]) -> None:
        self._checkpoint, self._things, self._first = checkpoint, things, checkpoint.part(0)
        self.size = checkpoint.size
        self._tensors = merge(checkpoint)
        self._meshes = Meshes(things)
        self._live = dict(
            objects.named_tensors({n: objects.state_of(t) for n, t in things.items()})
        )
        self._differing = {name: self._differences(name) for name in self._first.outline}
        self._refuse_unless_shards_can_be_joined()
        self._state, _ = unpickle(self._first.read(SKELETON), self._tensor_for, things, step)

    def load(self) -> list[str]:
        """Return what was each rank's own, and so is reset."""
        reset = ["the global random generators"]
        for name, thing in self._things.items():
            state, differing = self._state[name], self._differing[name]
            if isinstance(thing, torch.nn.Module | torch.optim.Optimizer):
                reset += [f"{name}.{key} (to rank 0's)" for key in differing]
            elif objects.is_plain_dict(thing):
                state = {key: value for key, value in state.items() if key not in differing}
                state |= {key: thing[key] for key in differing if key in thing}
                reset += [f"{name}[{key!r}]" for key in differing]
            elif differing:
                reset.append(name)
                continue
            objects.set_state(thing, state)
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

    def _tensor_for(self, reference: Reference) -> torch.Tensor:
        whole = self._whole(self._first, reference)
        shape = torch.Size(whole.first.whole)
        like = next((t for t in self._counterparts(reference.name) if t.shape == shape), None)
        mesh = placements = None
        if objects.is_dtensor(like):
            mesh, placements = like.device_mesh, like.placements  # type: ignore[union-attr]
        elif like is None and reference.sharding:
            (_, names, sizes), placements, _, _ = reference.sharding
            mesh = self._meshes.find(lambda found: (found[1], len(found[2])) == (names, len(sizes)))
        if mesh is None:
            return whole.read().to(reference.device if torch.cuda.is_available() else "cpu")
        local = whole.read(*objects.shard_of(shape, mesh, placements)).to(mesh.device_type)
        stride = torch.empty(shape, device="meta").stride()
        return torch.distributed.tensor.DTensor.from_local(
            local, mesh, placements, shape=shape, stride=stride
        )

    def _counterparts(self, name: str) -> Iterator[Any]:
        """This job's tensors that may show how the saved one of that name is to be sharded."""
        if name in self._live:
            yield self._live[name]
        # A new optimizer has no state yet. What has a parameter's shape is sharded as that is.
        match self._first.paths.get(name):
            case (str(owner), "state", str(index), *rest) if index.isdigit() and rest != ["step"]:
                groups = getattr(self._things.get(owner), "param_groups", ())
                yield from [p for group in groups for p in group["params"]][int(index) :][:1]
