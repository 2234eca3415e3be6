"""What an agent logs as the job goes on: each decision, its own place, and what it waits for."""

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
    await race(_decisions(member), _warnings(member), _places(member), _waits(member))


async def _decisions(member: Member) -> None:
    said = member.job.reason if member.job.phase == "running" else ""
    ruling = member.job.outcome
    while True:
        # The final report logs the verdict.
        if member.job.reason != said and not member.job.verdict:
            # Of two decisions in quick succession an agent may see only the second.
            if member.job.outcome != ruling and member.job.outcome not in member.job.reason:
                log.info("%s.", member.job.outcome)
            said, ruling = member.job.reason, member.job.outcome
            log.info("%s", said)
        await member.changed.next()


async def _warnings(member: Member) -> None:
    said: list[str] = []
    while True:
        for warning in member.job.warnings:
            if warning not in said:
                log.warning("WARNING: %s", warning)
        said = member.job.warnings
        await member.changed.next()


async def _places(member: Member) -> None:
    said = 0
    while True:
        job, seat = member.job, member.seat
        if job.phase == "running" and job.round > said:
            said = job.round
            if seat:
                first = seat.number * job.spec.workers_per_seat
                last = first + job.spec.workers_per_seat - 1
                ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
                log.info("round %d: this agent has seat %d (%s).", said, seat.number, ranks)
            elif member.exclusion:
                log.warning("%s", member.exclusion.explained(member.keys.job_id))
            else:
                log.info(
                    "round %d: this agent is a spare, until it is needed or the job ends.", said
                )
        await member.changed.next()


async def _waits(member: Member) -> None:
    while True:
        await member.changed.until(lambda: _wait_of(member))
        await _remind(member, _wait_of(member))


async def _remind(member: Member, wait: object) -> None:
    # Each reminder costs every agent a read, so the first waits until a busy etcd has caught up.
    began, pause = now(), max(FIRST_REMINDER, 1.5 * member.timing.call_timeout)
    while not await within(pause, member.changed.until(lambda: _wait_of(member) != wait)):
        member.request_read()  # The reason for a wait is not watched, so it must be read.
        await asyncio.sleep(0.25)
        if _wait_of(member) == wait:
            log.info("%s; waiting since %s.", _what_for(member), duration(round(now() - began)))
        pause = min(2 * pause, LONGEST_SILENCE)


def _wait_of(member: Member) -> tuple[int, str] | None:
    job, report = member.job, member.report
    has_reported = report and report.round == job.round and (report.finished or report.fault)
    if job.verdict or (job.phase == "running" and not has_reported):
        return None
    return job.round, job.phase


def _what_for(member: Member) -> str:
    if member.wait_reason:
        return member.wait_reason
    if member.job.phase == "running" and member.report and member.report.finished:
        return "other seats' workers are still running, which has no time limit"
    return "no word from an arbiter"
