"""The fingerprint of one training step: a few kilobytes of JSON."""

import math
import operator
import random
from collections.abc import Sequence
from typing import Any, TypedDict

import xxhash

SAMPLED_VALUES = 512  # of each tensor
_BUCKETS = 32
_SIGNS = random.Random(0).choices((-1, 1), k=SAMPLED_VALUES)


class Sketch(TypedDict):
    """A summary of one tensor, or of the plain numbers among a module's arguments."""

    exact: str  # its type and shape, and a digest of its values unless they are floating-point
    # Sums of floating-point values with random signs, which preserve distances between tensors.
    sums: list[float]


class Call(TypedDict):
    module: str  # its class
    inputs: list[Sketch]
    outputs: list[Sketch]
    tolerance: float  # the relative distance up to which two sketches count as the same


class Moment(TypedDict):
    generators: dict[str, str]  # digests of the global random generators
    hyperparameters: dict[str, Any]
    trained: dict[str, int]  # how many of each module's parameters require a gradient


class Fingerprint(TypedDict):
    """A fault may cut the step short, so the calls and either `Moment` may be missing."""

    hardware: str  # the model of GPU, or "CPU"
    next_step: int  # the step of the commit that ends this one; a guess until that commit
    # Counters that rise as the job trains, such as a scheduler's position. They are read at the
    # start of the step's first run, and at the end of its repetition.
    counters: dict[str, int]
    # Whether gradients were being accumulated when the step began. If the step is being repeated,
    # any gradients count.
    has_gradients: bool
    calls: list[Call]
    after_first_call: Moment | None
    at_commit: Moment | None


def sketch_of(description: str, values: Sequence[Any], *, are_exact: bool) -> Sketch:
    if are_exact:
        return {"exact": f"{description} {digest(repr(values).encode())}", "sums": []}
    signed = list(map(operator.mul, (v if math.isfinite(v) else 0.0 for v in values), _SIGNS))
    sums = (sum(signed[bucket::_BUCKETS]) for bucket in range(min(len(signed), _BUCKETS)))
    return {"exact": description, "sums": [float(f"{total:.6g}") for total in sums]}


def distance(ours: Sequence[Sketch], theirs: Sequence[Sketch]) -> float:
    """Return the greatest relative distance between two tensors in the same place, or infinity."""
    if [sketch["exact"] for sketch in ours] != [sketch["exact"] for sketch in theirs]:
        return math.inf
    pairs = [(a["sums"], b["sums"]) for a, b in zip(ours, theirs, strict=True) if a != b]
    return max((math.dist(a, b) / max(math.hypot(*a), math.hypot(*b)) for a, b in pairs), default=0)


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)
