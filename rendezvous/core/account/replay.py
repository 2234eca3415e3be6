"""Pure: computes an account from the events that are kept.

The replay gives the spans of any run. It also gives the totals of a run of the first release, which
stored no account and no spans.
"""

from collections.abc import Mapping

from rendezvous.core.account.spans import Boundary, add, begun, boundaries, interrupted
from rendezvous.core.gang import Gang
from rendezvous.records.account import Account, Span, Work
from rendezvous.records.agents import RoundProgress
from rendezvous.records.job import Event

ENDS_OF_A_ROUND = ("restarting", "succeeded", "failed", "stopped")


def replay(gang: Gang, now: float) -> tuple[Account, list[Span]]:
    events = sorted(
        (e for e in gang.events if e.number <= gang.job.changes.events), key=lambda e: e.number
    )
    progress = progress_by_round(gang.all_progress)
    account, spans = None, []
    for event in events:
        if event.spans:  # Events before this one may have been lost with an etcd.
            start = event.spans[0].start
            account = (account or Account(launched=start, until=start)).replace(until=start)
            ends: list[Boundary] = [(span.kind, span.round, span.end) for span in event.spans]
        elif event.type == "started" or (account and event.type in ENDS_OF_A_ROUND):
            start = event.time - event.phases.get("seat", 0)
            account = _with_phases(account or Account(launched=start, until=start), event)
            ends = boundaries(account, event.round, work_in(progress.get(event.round)), event.time)
        else:
            continue
        account, added = add(account, ends)
        spans += added
        if event.type == "started":
            account = begun(account, event.time)
        elif event.type in ENDS_OF_A_ROUND:
            account = account.replace(round_began=None)
    return account or Account(launched=now, until=now), spans


def progress_by_round(by_name: Mapping[str, RoundProgress]) -> dict[int, RoundProgress]:
    return {int(name): one for name, one in by_name.items() if name.isdecimal()}


def work_in(progress: RoundProgress | None) -> Work:
    """Return a round's work. With no record, as under the stock agent, all of it is training."""
    if progress is None:
        return Work(began=0)
    return progress.work or Work(began=progress.start + (progress.first_collective or 0))


def _with_phases(account: Account, event: Event) -> Account:
    ordered = event.time - event.phases.get("stop", 0)
    account = interrupted(account, ordered - event.phases.get("notice", 0))
    return account.replace(stop_ordered=ordered)
