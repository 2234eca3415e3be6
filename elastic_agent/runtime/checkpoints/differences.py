"""Finds the parts of a checkpoint's state that differ between the ranks that saved it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from elastic_agent.runtime.checkpoints.merged import WholeTensor
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError, Part
from elastic_agent.runtime.checkpoints.structure import KeyPath, Reference, leaves

# Names of common buffers. Buffers are marked as such only in a module given to `restore` directly.
_USUAL_BUFFER = re.compile(r"(running_mean|running_var|num_batches_tracked)$")


def differing_keys(
    checkpoint: Checkpoint, tensors: Mapping[KeyPath | str, WholeTensor], name: str
) -> list[Any]:
    """Return the keys of an object's state whose values are not the same on all ranks."""
    parts = map(checkpoint.part, range(checkpoint.size))
    first, *others = (_contents(part, tensors, name) for part in parts)
    keys = dict.fromkeys(key for contents in (first, *others) for key in contents)
    return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


def may_differ(reference: Reference, whole: WholeTensor) -> bool:
    """Whether a tensor is a buffer or a generator's state, which may differ between ranks."""
    entry = whole.first.entry
    is_generator_state = entry.dtype == "torch.uint8" and len(entry.shape) == 1
    is_a_buffer = reference.is_buffer or bool(_USUAL_BUFFER.search(reference.name))
    return is_a_buffer or is_generator_state


def is_among(name: str, given: Collection[str]) -> bool:
    """Whether `name`, or a dotted prefix of it, is among the `given` names."""
    return any(name == other or name.startswith(f"{other}.") for other in given)


def refuse_to_reset(saved_by: int, names: list[str], reset: Collection[str]) -> None:
    """Raise unless the user's `reset` argument covers every one of `names`."""
    if unnamed := [name for name in names if not is_among(name, reset)]:
        raise MismatchError(
            f"the state was saved by {saved_by} rank{'s' * (saved_by > 1)}, and no other number "
            f"of ranks can resume from its {', '.join(unnamed[:4])}. Run that many, or pass "
            f"reset={unnamed[:4]!r} to start that part afresh, which may repeat data."
        )


def _contents(
    part: Part, tensors: Mapping[KeyPath | str, WholeTensor], name: str
) -> dict[Any, str]:
    def content(leaf: object) -> object:
        if not isinstance(leaf, Reference):
            return leaf
        is_whole = leaf.sharding and not tensors[part.paths.get(leaf.name, leaf.name)].others
        return "sharded" if is_whole else part.digests[leaf.name]

    def describe(value: object) -> str:
        text = repr([(path, content(leaf)) for path, leaf in leaves(value)])
        # A tensor inside a custom object appears in `text` only by name, so add its digest.
        return text + "".join(part.digests[n] for n in unlisted if repr(n) in text)

    unlisted = [n for n in part.entries if n not in part.paths]
    state = part.structure.get(name)
    items = state.items() if isinstance(state, Mapping) else [("", state)]
    return {key: describe(value) for key, value in items}
