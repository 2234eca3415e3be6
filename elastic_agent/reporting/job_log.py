"""What an agent logs as the job goes on: each decision, its own seat, and what it waits for."""

import asyncio
import logging

from rendezvous.member.member import Member
from rendezvous.util.aio import now, race, within
from rendezvous.util.text import counted, duration

log = logging.getLogger(__name__)

FIRST_REMINDER = 5.0
LONGEST_SILENCE = 60.0


async def log_job(member: Member) -> None:
    """Run until cancelled."""
    spec = member.job.spec
    seats, workers = counted(spec.size, "seat"), counted(spec.workers_per_seat, "worker")
    log.info("joined job %s: %s of %s.", member.keys.job_id, seats, workers)
    await member.flush()
    await race(_decisions(member), _warnings(member), _seats(member), _waits(member))


async def _decisions(member: Member) -> None:
    logged = member.job.reason if member.job.phase == "running" else ""
    outcome = member.job.outcome
    while True:
        # The final report logs the verdict.
        if member.job.reason != logged and not member.job.verdict:
            # An agent may see only the second of two quick decisions, so log the round's outcome.
            if member.job.outcome != outcome and member.job.outcome not in member.job.reason:
                log.info("%s.", member.job.outcome)
            logged, outcome = member.job.reason, member.job.outcome
            log.info("%s", logged)
        await member.changed.next()


async def _warnings(member: Member) -> None:
    logged: list[str] = []
    while True:
        for warning in member.job.warnings:
            if warning not in logged:
                log.warning("WARNING: %s", warning)
        logged = member.job.warnings
        await member.changed.next()


async def _seats(member: Member) -> None:
    logged = 0
    while True:
        job, seat = member.job, member.seat
        if job.phase == "running" and job.round > logged:
            logged = job.round
            if seat:
                first = seat.number * job.spec.workers_per_seat
                last = first + job.spec.workers_per_seat - 1
                ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
                log.info("round %d: this agent has seat %d (%s).", logged, seat.number, ranks)
            elif member.exclusion:
                log.warning("%s", member.exclusion.explained(member.keys.job_id))
            else:
                spare = "a spare, until it is needed or the job ends"
                log.info("round %d: this agent is %s.", logged, spare)
        await member.changed.next()


async def _waits(member: Member) -> None:
    while True:
        await member.changed.until(lambda: _current_wait(member))
        await _remind(member, _current_wait(member))


async def _remind(member: Member, wait: object) -> None:
    # Each reminder costs every agent a read, so the first waits until a busy etcd has caught up.
    began, pause = now(), max(FIRST_REMINDER, 1.5 * member.timing.call_timeout)
    while not await within(pause, member.changed.until(lambda: _current_wait(member) != wait)):
        member.request_read()  # The reason for a wait is not watched, so it must be read.
        await asyncio.sleep(0.25)
        if _current_wait(member) == wait:
            waited = duration(round(now() - began))
            log.info("%s; waited %s so far.", _wait_reason(member), waited)
        pause = min(2 * pause, LONGEST_SILENCE)


def _current_wait(member: Member) -> tuple[int, str] | None:
    """Identify the wait that this agent is in. None if the job trains or has ended."""
    job, report = member.job, member.report
    has_reported = report and report.round == job.round and (report.finished or report.fault)
    if job.verdict or (job.phase == "running" and not has_reported):
        return None
    return job.round, job.phase


def _wait_reason(member: Member) -> str:
    if member.wait_reason:
        return member.wait_reason
    if member.job.phase == "running" and member.report and member.report.finished:
        return "other seats' workers are still running, which has no time limit"
    return "waiting for a decision from the arbiter (the agents' elected leader)"
