"""Loads one rank's snapshot into the script's objects, by unpickling its structure for real."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.checkpoints.structure import STRUCTURE, Reference, Unpickler
from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.state import generators, optimizers, stateful
from elastic_agent.runtime.state.originals import Originals
from elastic_agent.runtime.state.packing import Extras
from elastic_agent.runtime.state.tensor_builder import TensorBuilder


def load(
    objects: Mapping[str, Any],
    originals: Originals,
    step: int,
    tensors: Mapping[str, torch.Tensor],
    *,
    is_shared: bool,
) -> Extras:
    """The rank's own GPU must be current. If `is_shared`, the objects get copies of `tensors`."""
    builder = TensorBuilder(objects, originals.by_place, may_keep_values=not is_shared)
    has_strides = True

    def tensor_for(reference: Reference) -> Any:
        nonlocal has_strides
        has_strides &= not reference.is_of_an_earlier_format
        return builder.build(reference, tensors.get(reference.name))

    states, extras = unpickle(tensors[STRUCTURE], tensor_for, objects, step)
    set_states(objects, states, extras, originals, has_strides=has_strides)
    generators.set_states(extras.generators)
    return extras


def set_states(
    objects: Mapping[str, Any],
    states: Mapping[str, Any],
    extras: Extras,
    originals: Originals,
    *,
    has_strides: bool,
) -> None:
    dicts = [states[name] for name, obj in objects.items() if stateful.is_plain_dict(obj)]
    originals.fill(dicts, extras.originals)
    for name, obj in objects.items():
        stateful.set_state(obj, states[name])
        if optimizers.is_standard(obj):
            if extras.parameter_kinds.get(name) == optimizers.parameter_kinds(obj):
                optimizers.undo_casts(obj, states[name])
            if not has_strides:
                optimizers.take_strides_of_parameters(obj, states[name])


def unpickle(
    structure: torch.Tensor,
    tensor_for: Callable[[Reference], Any],
    objects: Mapping[str, Any],
    step: int,
) -> tuple[dict[str, Any], Extras]:
    """Return the objects' states by name, and the snapshot's `Extras`."""
    unpickler = Unpickler(bytes_of(structure), lambda fields: tensor_for(Reference.of(fields)))
    match unpickler.load():
        case (states, generator_states):  # Up to format 2 a checkpoint has only this pickle.
            extras = Extras(generator_states, originals={}, parameter_kinds={})
        case (states,):
            extras = Extras(*unpickler.load())
    if missing := objects.keys() - states.keys():
        raise MismatchError(
            f"the state of step {step} has {', '.join(states)}, but no {missing.pop()}. "
            "Give restore() the names that it had then, or use another checkpoint_dir."
        )
    return states, extras
