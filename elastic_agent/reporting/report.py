"""The final report, which is the same on every agent."""

import contextlib
import logging
import os
from collections.abc import Sequence

from rendezvous.records import Event, Job
from rendezvous.util.text import counted, duration, printable, shortened

log = logging.getLogger(__name__)

# Kubernetes shows this file in the pod's status, and keeps only so much of it.
TERMINATION_LOG = "/dev/termination-log"
TERMINATION_LOG_BYTES = 4096


def final_report(job: Job, events: Sequence[Event], *, with_traceback: bool = True) -> list[str]:
    lines = [job.reason]
    if job.rule:
        lines.append(f"Rule: {job.rule}")
    if job.restarts:
        more = ", besides the training that was done again" if job.started_over else ""
        lines.append(f"{counted(job.restarts, 'restart')}, {duration(job.time_lost)} lost{more}:")
        lines += _restarts(job, events)
    lines += [f"WARNING: {warning}" for warning in job.warnings]
    if job.cause and job.cause.detail and not with_traceback:
        lines.append("The whole error is above, where it was first printed.")
    elif job.cause and job.cause.detail:
        lines.append(f"From rank {job.cause.rank} on {job.cause.node}:")
        lines += [f"  {line}" for line in job.cause.detail.expandtabs().splitlines()]
    return lines


def _restarts(job: Job, events: Sequence[Event]) -> list[str]:
    lost = {event.round - 1: event.time_lost for event in events if event.type == "started"}
    lines = []
    for event in events:
        if event.type == "restarting":
            seconds = lost.get(event.round)
            cost = "" if seconds is None else f" Lost {duration(seconds)}."
            lines.append(f"  {event.message}{cost}")
    unlisted = job.restarts - len(lines)
    return [f"  ({unlisted} earlier not shown)", *lines] if unlisted > 0 else lines


def publish(lines: Sequence[str], *, level: int, logged: Sequence[str] = ()) -> None:
    """`logged` takes the place of `lines` in the log, which may have some of them already."""
    for line in logged or lines:
        log.log(level, "%s", line)
    with contextlib.suppress(OSError):
        descriptor = os.open(TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        with open(descriptor, "wb") as file:
            text = "".join(f"{printable(line)}\n" for line in lines)
            file.write(shortened(text, TERMINATION_LOG_BYTES).encode())
