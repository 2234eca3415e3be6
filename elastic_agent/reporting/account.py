"""The account of a run's time in words, for `resilient history` and the final report."""

from collections.abc import Iterator, Mapping

from rendezvous.records.account import TimeClass
from rendezvous.util.text import duration

LABELS: dict[TimeClass, str] = {
    "training": "training",
    "starting": "starting",
    "unnoticed": "unnoticed fault or hang",
    "stopping": "stopping",
    "waiting": "waiting for a node",
    "down": "down with no agent",
    "redone": "work done again",
}
UNKNOWN_STEPS = "The script's steps are not known, so any that it did again count as training."


def account_lines(seconds: Mapping[TimeClass, float], *, may_hide_repeats: bool) -> Iterator[str]:
    """It leaves out the classes that have no time."""
    seconds = {kind: round(seconds.get(kind, 0), 3) for kind in LABELS}
    if not (elapsed := sum(seconds.values())):
        return
    lost = elapsed - seconds["training"]
    yield f"goodput {1 - lost / elapsed:.1%}: {duration(lost)} of {duration(elapsed)} lost"
    for kind, label in LABELS.items():
        if seconds[kind]:
            yield f"  {label:<24}{duration(seconds[kind]):>8}{seconds[kind] / elapsed:>8.1%}"
    if may_hide_repeats and seconds["training"] >= 1:
        yield f"  {UNKNOWN_STEPS}"
