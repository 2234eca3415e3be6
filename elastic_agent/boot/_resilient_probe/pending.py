"""Pure: how far a GPU has come, from the collectives that it has not finished."""

from __future__ import annotations

# After a collective has waited for this many seconds, slower ways of looking at it are worth it.
LONG_WAIT = 30.0


class Pending:
    """A collective that the script has enqueued on a GPU, and that has not ended."""

    def __init__(self, group: str, number: int | None, may_have_started: bool) -> None:
        self.group = group
        self.number = number  # counted within the group; None for a send or a receive
        self.may_have_started = may_have_started


def device_position(pending: list[Pending]) -> tuple[dict[str, int], bool]:
    """Return how far the GPU has come, given each group's collectives with the oldest first.

    That is the number of collectives that it has entered, for each group in which some have not
    ended, and whether it is stuck: it has such collectives, and has started none of them. A GPU
    that waits for its peers does so inside a collective.
    """
    entered: dict[str, int] = {}
    for collective in pending:
        if (number := collective.number) is not None:
            reached = number if collective.may_have_started else number - 1
            entered.setdefault(collective.group, reached)
    return entered, bool(pending) and not any(one.may_have_started for one in pending)
