"""What can go wrong in a simulated step, and what each rank then reports."""

import math
from dataclasses import dataclass

from rendezvous.records.bad_steps import BadStep


@dataclass
class Spoiler:
    """Makes a step go wrong on the ranks that have this seat and node. None matches any."""

    step: int
    kind: str = "nan"  # or "raise", or "drift"
    seat: int | None = None
    node: str | None = None
    times: float = math.inf
    lasts: bool = False  # It also spoils every later step.
    is_seen: bool = True  # The rank's loss shows the NaN before the gradients are reduced.
    has_same_inputs: bool = True
    error: str = "ValueError: a label is out of range"
    # The cause entered the state in the first run of this step, so an older state is free of it.
    planted_at: int | None = None

    def strike(self, step, workers, marks):
        """Return the workers whose step goes wrong. `marks` describe the state before it."""
        is_due = step == self.step or (self.lasts and step > self.step)
        if not (is_due and self.times) or (self.planted_at and "planted" not in marks):
            return []
        if self.kind == "nan" and step in marks:  # Its update is skipped.
            return []
        hit = [
            worker
            for worker in workers
            if self.seat in (None, worker.rank) and self.node in (None, worker.process.node)
        ]
        self.times -= bool(hit)
        return hit


def non_finite(rank, step, *, is_origin):
    return BadStep(
        kind="non_finite",
        after=step - 1,
        step=step,
        seen_at=step,
        rank=rank,
        evidence="origin" if is_origin else "state",
        what="the loss is not finite" if is_origin else "the parameters are not finite",
    )


def drift(rank, after, step, *, odd, size):
    evidence = "state" if size == 2 else "origin" if rank in odd else "none"
    return BadStep(kind="drift", after=after, step=step, seen_at=step, rank=rank, evidence=evidence)
