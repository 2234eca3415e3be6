"""Pure functions that say how a repeated step differs from its first run."""

import math
from dataclasses import dataclass, field

from elastic_agent.runtime.state.resume_check.fingerprint import Call, Fingerprint, Moment, distance

_GENERATORS = {"python": "Python", "numpy": "NumPy", "torch": "torch", "cuda": "CUDA"}


@dataclass
class Comparison:
    """What one rank has found."""

    has_compared_calls: bool = False
    has_other_inputs: bool = False  # or other random numbers, which would explain other outputs
    has_other_outputs: bool = False  # from the same inputs
    differences: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)  # what should have been restored

    def note(self, difference: str, remedy: str) -> None:
        if difference not in self.differences:
            self.differences.append(difference)
        if remedy not in self.remedies:
            self.remedies.append(remedy)


def compare(first: Fingerprint, again: Fingerprint) -> Comparison:
    found = Comparison()
    if first["next_step"] != again["next_step"]:  # The script has skipped a step.
        return found
    calls = list(zip(first["calls"], again["calls"], strict=False))
    found.has_compared_calls = any(before["outputs"] for before, _ in calls)
    if calls:
        moments = first["after_first_call"], again["after_first_call"]
        found.has_other_inputs = _compare(*moments, found)
    for before, now in calls:
        if not _is_the_same_call(before, now, found):
            break  # Later calls depend on this one, and so differ too.
    _compare(first["at_commit"], again["at_commit"], found)
    for name, count in first["counters"].items():
        if (now_count := again["counters"].get(name, count)) < count:
            found.note(f"{name} has gone back to step {now_count}", name.partition(" of ")[0])
    if first["has_gradients"] and not again["has_gradients"]:
        found.note(
            "the gradients that were being accumulated are lost",
            "the gradients, or else commit only after optimizer.step()",
        )
    return found


def _is_the_same_call(first: Call, again: Call, found: Comparison) -> bool:
    module, tolerance = again["module"], max(first["tolerance"], again["tolerance"])
    if distance(first["inputs"], again["inputs"]) > tolerance:
        found.has_other_inputs = True
        found.note(
            f"the inputs of {module} differ",
            "the data loader or its position, with any batch that is fetched ahead",
        )
        return False
    if (apart := distance(first["outputs"], again["outputs"])) <= tolerance:
        return True
    has_seen_inputs = len(again["inputs"]) > 1  # The last sketch is of plain numbers.
    found.has_other_inputs |= not has_seen_inputs
    found.has_other_outputs = not found.has_other_inputs
    how = f"by {_percent(apart)}" if apart < math.inf else "in shape or type"
    if found.has_other_outputs:
        found.note(
            f"the outputs of {module} differ {how} although its inputs are the same, as if its "
            "weights or its code had changed",
            "every module, with any attribute that changes as it trains",
        )
    else:
        found.note(f"the outputs of {module} differ {how}", "all that its inputs depend on")
    return False


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "less than 0.1%"


def _compare(first: Moment | None, again: Moment | None, found: Comparison) -> bool:
    """Note how two moments differ in `found`. Return whether the random generators differ."""
    if not (first and again):
        return False
    for name, before in first["hyperparameters"].items():
        if (now := again["hyperparameters"].get(name, before)) != before:
            found.note(f"{name} is {now} and was {before}", "the scheduler")
    for name, count in first["trained"].items():
        if (now_count := again["trained"].get(name, count)) != count:
            found.note(
                f"{name} trains {now_count} of its parameters and trained {count}",
                "what decides which layers are frozen",
            )
    others = [
        _GENERATORS[name]
        for name, before in first["generators"].items()
        if again["generators"].get(name, before) != before
    ]
    for owner in others:
        found.note(
            f"{owner}'s random generator has drawn other numbers",
            "whatever was drawn before the loop or ahead of its step",
        )
    return bool(others)
