"""The global random generators of Python, NumPy and torch. The rank's own GPU must be current."""

import contextlib
import importlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def is_generator(obj: object) -> bool:
    kinds = [random.Random, torch.Generator]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    return isinstance(obj, tuple(kinds))


def get_states(gpu: int | str = "cuda") -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state(gpu)
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state()
    return states


def names() -> set[str]:
    """Return the keys that `get_states` would have now, which is much quicker."""
    found = {"python", "torch"}
    if torch.cuda.is_initialized():
        found.add("cuda")
    if sys.modules.get("numpy.random"):
        found.add("numpy")
    return found


def set_states(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"])
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Put the global generators back, at the end of the block, to their states at its start."""
    states = get_states()
    try:
        yield
    finally:
        set_states(states)
