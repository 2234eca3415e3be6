"""Computes how far a GPU has come from the collectives that it has not finished."""

from __future__ import annotations

# Once a collective has waited for this many seconds, slower ways to inspect it are worthwhile.
LONG_WAIT = 30.0


class Pending:
    """A collective that the script has enqueued, and that has not ended."""

    def __init__(self, group: str, number: int | None, has_started: bool | None) -> None:
        self.group = group
        self.number = number  # counted within the group; None for a send or a receive
        self.has_started = has_started  # None if starts are not recorded
        self.may_have_started = has_started is not False


def oldest(pending: list[Pending]) -> dict[str, int]:
    """Return the number of each group's first pending collective."""
    return {one.group: one.number for one in reversed(pending) if one.number is not None}


def device_position(pending: list[Pending]) -> tuple[dict[str, int], bool]:
    """Return how far the GPU has come, given each group's collectives with the oldest first.

    The result has the number of collectives that the GPU has entered in each group with pending
    ones, and whether the GPU is stuck: it has pending collectives, but has started none. A GPU that
    only waits for its peers does so inside a collective.
    """
    entered: dict[str, int] = {}
    for collective in pending:
        if (number := collective.number) is not None:
            reached = number if collective.may_have_started else number - 1
            entered.setdefault(collective.group, reached)
    return entered, bool(pending) and not any(one.may_have_started for one in pending)
