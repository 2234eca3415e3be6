"""Pure: cuts the time that an account has yet to settle into spans."""

import math
from collections.abc import Iterable

from rendezvous.records.account import Account, Span, TimeClass, Work

# A class, the round that it goes with, and the moment up to which it lasts.
Boundary = tuple[TimeClass, int, float]


def boundaries(account: Account, round_: int, work: Work, end: float) -> list[Boundary]:
    """Say where each class ends. `round_` is running, being stopped or being waited for."""
    if (began := account.round_began) is None:
        return [("waiting", round_ - 1, end)]

    def moment(seconds: float | None) -> float:
        return math.inf if seconds is None else began + seconds

    ordered = min(end, account.stop_ordered or math.inf)
    halted = min(ordered, account.trained_until or math.inf, moment(work.halted))
    return [
        ("starting", round_ - 1, min(halted, moment(work.began))),
        ("redone", round_ - 1, min(halted, moment(work.redone_until))),
        ("training", round_, halted),
        ("unnoticed", round_, ordered),
        ("stopping", round_, end),
    ]


def add(account: Account, ends: Iterable[Boundary]) -> tuple[Account, list[Span]]:
    """Settle these spans. Each starts where the last ended, so they add up despite clock skew."""
    seconds, until, spans = dict(account.seconds), account.until, []
    for kind, round_, end in ends:
        if end > until:
            spans.append(Span(kind=kind, round=round_, start=until, end=end))
            seconds[kind] = seconds.get(kind, 0) + end - until
            until = end
    return account.replace(seconds=seconds, until=until), spans


def begun(account: Account, moment: float) -> Account:
    """Record that a round was ordered at `moment`."""
    return account.replace(round_began=moment, trained_until=None, stop_ordered=None)


def interrupted(account: Account, moment: float) -> Account:
    """Record that the present round, if there is one, has not trained since `moment`."""
    if account.round_began is None:
        return account
    moment = max(moment, account.round_began)
    return account.replace(trained_until=min(moment, account.trained_until or math.inf))


def lost_by_round(spans: Iterable[Span]) -> dict[int, dict[TimeClass, float]]:
    """The seconds that each round's stalls and end cost, up to the next round's first new step."""
    lost: dict[int, dict[TimeClass, float]] = {}
    for span in spans:
        if span.kind != "training":
            seconds = lost.setdefault(span.round, {})
            seconds[span.kind] = seconds.get(span.kind, 0) + span.end - span.start
    return lost
