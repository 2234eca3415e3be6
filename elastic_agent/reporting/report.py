"""The final report, which is the same on every agent, and the account of time in words."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence

from rendezvous.core import saving
from rendezvous.core.account import ledger
from rendezvous.core.account.replay import ENDS_OF_A_ROUND
from rendezvous.core.account.spans import lost_by_round
from rendezvous.core.gang import Gang
from rendezvous.records.account import Span, TimeClass
from rendezvous.records.job import Event, Job
from rendezvous.util.text import counted, duration, percent, printable, shortened

log = logging.getLogger(__name__)

# Kubernetes shows this file in the pod's status, and keeps only this many bytes of it.
TERMINATION_LOG = "/dev/termination-log"
TERMINATION_LOG_BYTES = 4096
LABELS: dict[TimeClass, str] = {
    "training": "training",
    "starting": "starting",
    "unnoticed": "unnoticed fault or hang",
    "stopping": "stopping",
    "waiting": "waiting for a node",
    "down": "down with no agent",
    "redone": "work done again",
}
UNKNOWN_STEPS = "The script does not report its steps, so any repeated steps count as training."


def final_report(job: Job, events: Sequence[Event], *, with_traceback: bool = True) -> list[str]:
    lines = [job.reason]
    if outcome := saving.outcome_text(job):
        lines.append(outcome)
    if job.rule:
        lines.append(f"Rule: {job.rule}")
    account, spans = ledger.read(Gang(job, events=events), now=0)
    if job.restarts:
        lines.append(f"{counted(job.restarts, 'restart')}, {duration(account.lost)} lost in total:")
        lines += _restarts(job, events, spans)
    may_hide_repeats = bool(job.restarts and not account.furthest_step)
    lines += account_lines(account.seconds, may_hide_repeats=may_hide_repeats)
    lines += [f"WARNING: {warning}" for warning in job.warnings]
    if job.cause and job.cause.detail and not with_traceback:
        lines.append("The full traceback is printed above.")
    elif job.cause and job.cause.detail:
        lines.append(f"From rank {job.cause.rank} on {job.cause.node}:")
        lines += [f"  {line}" for line in job.cause.detail.expandtabs().splitlines()]
    return lines


def account_lines(seconds: Mapping[TimeClass, float], *, may_hide_repeats: bool) -> Iterator[str]:
    """Yield the goodput, and a line for each class that has any time."""
    seconds = {kind: round(seconds.get(kind, 0), 3) for kind in LABELS}
    if not (elapsed := sum(seconds.values())):
        return
    lost = duration(elapsed - seconds["training"])
    if seconds["training"] and lost == duration(elapsed):
        lost = "nearly all"
    yield f"goodput {percent(seconds['training'] / elapsed)}: {lost} of {duration(elapsed)} lost"
    for kind, label in LABELS.items():
        if seconds[kind]:
            yield f"  {label:<24}{duration(seconds[kind]):>12}{percent(seconds[kind] / elapsed):>8}"
    if may_hide_repeats and seconds["training"] >= 1:
        yield f"  {UNKNOWN_STEPS}"


def _restarts(job: Job, events: Sequence[Event], spans: Sequence[Span]) -> list[str]:
    lost = {n: round(sum(by_class.values()), 3) for n, by_class in lost_by_round(spans).items()}
    lines = [
        f"  {event.message} Lost {duration(lost.get(event.round, 0))}."
        for event in events
        # A verdict can end an earlier round too, if the job was then requeued.
        if event.type in ENDS_OF_A_ROUND and event.round < job.round
    ]
    unlisted = job.restarts - len(lines)
    return [f"  ({unlisted} earlier not shown)", *lines] if unlisted > 0 else lines


def publish(lines: Sequence[str], *, level: int, logged: Sequence[str] = ()) -> None:
    """Log the report and give it to Kubernetes. If given, `logged` is logged in its place."""
    for line in logged or lines:
        log.log(level, "%s", line)
    with contextlib.suppress(OSError):
        descriptor = os.open(TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        with open(descriptor, "wb") as file:
            text = "".join(f"{printable(line)}\n" for line in lines)
            file.write(shortened(text, TERMINATION_LOG_BYTES).encode())
