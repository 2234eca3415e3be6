"""Pure: keeps the account as the job goes on, and reads it.

The totals are in the job's record, so they outlast the events, which hold the spans. To settle time
is to add it to the totals. A round is settled only when it ends, because until then a pause may
turn out to be a hang. A reader settles the remaining time in memory, with the same code.
"""

from collections.abc import Sequence
from dataclasses import replace

from rendezvous.core.account.replay import ENDS_OF_A_ROUND, replay, work_in
from rendezvous.core.account.spans import add, begun, boundaries, interrupted
from rendezvous.core.gang import Decision, Gang
from rendezvous.core.pauses import stalled_for
from rendezvous.records.account import Account, Span, Work
from rendezvous.records.job import Event
from rendezvous.util.text import duration

_SETTLING_EVENTS = ("started", "resumed", "agents_back", *ENDS_OF_A_ROUND)


def read(gang: Gang, now: float) -> tuple[Account, list[Span]]:
    """Return the account up to `now`, or to the run's end, and the spans that are still known."""
    replayed, spans = replay(gang, now)
    account = gang.job.account or replayed
    if gang.job.verdict:
        return account, spans
    account, latest = _settle(gang, account, _work_of(gang), now)
    return account, spans + latest


def record(gang: Gang, decision: Decision, now: float) -> Decision:
    """Return `decision` with what it adds to the account."""
    before, job = gang.job, decision.job
    account = stored = _account_of(gang, now)
    if job.is_stalled and not before.is_stalled:
        account = interrupted(account, now - stalled_for(gang))
    if (before.phase, job.phase) == ("running", "restarting"):
        account = interrupted(account, now - (job.cause.unnoticed if job.cause else 0))
        account = account.replace(stop_ordered=now)

    events = []
    for event in decision.events:
        if event.type in _SETTLING_EVENTS:
            account, event = _settle_with(event, gang, account, now)
        events.append(event)
    if job.round > before.round:  # A planned stop does steps after the last progress record.
        account = account.replace(furthest_step=max(account.furthest_step, job.training.reached))
    if job.verdict and not (before.verdict or gang.members):
        account = account.replace(down_since=last_seen(gang, now))
    job = job if account == stored else job.replace(account=account)
    return replace(decision, job=job, events=tuple(events))


def announce_return(gang: Gang, resumed_at: float) -> Decision:
    """Return the decision whose event settles the time for which the run had no agent."""
    job = gang.job.replace(resumed_at=None)
    is_requeued = job.cause and job.cause.stop_reason == "requeued"
    if is_requeued and job.phase == "waiting":
        job = job.replace(cause=None)  # The requeue has cut no round short.
    if not gang.was_abandoned:
        return Decision(job)
    seconds = max(0, resumed_at - last_seen(gang, resumed_at))
    where = "in the queue" if is_requeued and not gang.seats else "with no agent"
    message = f"the job resumes after {duration(seconds)} {where}."
    return Decision(job, events=(Event(type="agents_back", round=job.round, message=message),))


def last_seen(gang: Gang, now: float) -> float:
    """The last moment at which the run is known to have had an agent."""
    account = _account_of(gang, now)
    signs = (record.time for record in (gang.last_seen, gang.progress) if record)
    return account.down_since or max(account.until, account.stop_ordered or 0, *signs)


def _account_of(gang: Gang, now: float) -> Account:
    return gang.job.account or replay(gang, now)[0]


def _settle_with(event: Event, gang: Gang, account: Account, now: float) -> tuple[Account, Event]:
    work = _work_of(gang)
    if event.type == "succeeded":
        # Time after the last step is no hang. Workers that showed no progress count as training.
        reports = [report.work for report in map(gang.report, gang.seats) if report and report.work]
        work = _merged(reports) if reports else work.replace(halted=None)
        work = work.replace(began=work.began or 0)
        if account.round_began and work.halted and not account.trained_until:
            account = account.replace(stop_ordered=account.round_began + work.halted)
    account, spans = _settle(gang, account, work, now)
    event = event.replace(spans=tuple(spans))

    if event.type == "started":
        time_lost = round(max(0, now - (account.trained_until or now)), 3)
        return begun(account, now), event.replace(time_lost=time_lost)
    if event.type == "resumed":
        return account.replace(trained_until=None), event
    if event.type in ENDS_OF_A_ROUND and account.round_began is not None:
        if work.halted is not None:
            account = interrupted(account, account.round_began + work.halted)
        step = work.furthest_step or account.furthest_step
        return account.replace(round_began=None, furthest_step=step), event
    return account, event


def _settle(gang: Gang, account: Account, work: Work, now: float) -> tuple[Account, list[Span]]:
    job, ends = gang.job, []
    if gang.was_abandoned or not gang.members:
        left = last_seen(gang, now)
        back = min(now, job.resumed_at or now) if gang.members else now
        ends = boundaries(account, job.round, work, left)
        ends.append(("down", job.round - (account.round_began is None), back))
        account = interrupted(account, left)
    return add(account, [*ends, *boundaries(account, job.round, work, now)])


def _work_of(gang: Gang) -> Work:
    """The round's work as the stopped agents report it, or else as seat 0 last did."""
    stopped = (m for m in gang.members.values() if m.ready_for == gang.job.round + 1)
    seats = [member.last_round.work for member in stopped if member.last_round.work]
    return _merged(seats) if seats else work_in(gang.progress)


def _merged(seats: Sequence[Work]) -> Work:
    """Merge the seats' work. The gang trains from its last seat's start to its last halt."""
    return Work(
        began=_latest([work.began for work in seats]),
        redone_until=max(work.redone_until for work in seats),
        halted=_latest([work.halted for work in seats]),
        furthest_step=max(work.furthest_step for work in seats),
    )


def _latest(moments: Sequence[float | None]) -> float | None:
    return None if None in moments else max(moment or 0 for moment in moments)
