"""Pure: what to do when the store has come back empty, or from an older snapshot.

Every agent remembers the job's record, the exclusions and its own seat. Whoever remembers more than
the store has puts the record back (`backup` does that), and the arbiter then collects the seats.
"""

from typing import Literal

from rendezvous.core.gang import MAX_MOVES, Decision, Gang, Move, Timers, Wait
from rendezvous.records.agents import Seat
from rendezvous.records.job import DataLoss, Event, Job

# How the stored record compares with the one that an agent knows. If it is "lost", the agent puts
# its own back. If the agent's run is "superseded", that run is over and another has its id. If it
# is "displaced", an earlier run has been put back in its place, and the agent joins that one.
Comparison = Literal["current", "lost", "superseded", "displaced"]


def compare(known: Job, stored: Job | None) -> Comparison:
    """Order two records alike on all agents, so that agents never overwrite each other in turn."""
    if stored is None:
        return "lost"
    if stored.run == known.run and stored.spec.requeues != known.spec.requeues:
        return "lost" if stored.spec.requeues < known.spec.requeues else "superseded"
    if stored.run == known.run:
        return "lost" if is_behind(stored, known) else "current"
    if (
        stored.lineage.epoch == known.lineage.epoch
        and stored.lineage.generation < known.lineage.generation
    ):
        return "lost"
    if known.verdict or stored.spec.submission != known.spec.submission:
        return "superseded"
    if (
        stored.lineage.epoch == known.lineage.epoch
        and stored.lineage.generation > known.lineage.generation
    ):
        # After a long outage, a newcomer may get in first and take the run for abandoned.
        is_alike = stored.spec.launch_line == known.spec.launch_line
        began_too_soon = is_alike and not (stored.lineage.previous or stored.layout.tasks)
        return (
            "lost" if began_too_soon and known.layout.tasks and not stored.verdict else "superseded"
        )
    return "lost" if (known.stage, known.run) > (stored.stage, stored.run) else "displaced"


def is_behind(one: Job, other: Job) -> bool:
    def progress(job: Job) -> tuple[object, ...]:
        return job.verdict is not None, job.stage, job.data_loss.restored, job.changes.serial

    return progress(one) < progress(other)


def restored(known: Job, stored: Job | None) -> Job:
    """The record to put back."""
    times = max(known.data_loss.restored, stored.data_loss.restored if stored else 0) + 1
    has_seats = bool(known.layout.tasks) and not known.verdict
    return known.replace(data_loss=DataLoss(restored=times, restoring=has_seats))


def still_holds(seen: Job, job: Job) -> bool:
    """Whether a seat that an agent had in `seen` is still its own: no round has begun since."""
    last_started = job.round - (job.phase == "waiting")
    return seen.stage >= job.replace(round=last_started, phase="running").stage


def restore_seats(gang: Gang, timers: Timers) -> Decision | Wait:
    """Put the seats back. One that nobody remembers stays empty, which ends the round."""
    job = gang.job
    seats: dict[int, Seat] = {}
    for member in gang.members.values():
        if member.held and member.held_in == job.data_loss.restored:
            seats.setdefault(member.held.number, member.held)
    # A seat that is in the store with nobody to hold it may have moved on since.
    known = {*seats, *(seat.number for seat in gang.seats.values() if seat.agent in gang.members)}
    if gang.takeover and (lost := gang.takeover.lost_seat):
        seats.setdefault(lost.number, lost)
        known.add(lost.number)
    seats |= {seat.number: seat for seat in gang.seats.values()}
    # An agent that asks for a seat and does not hold it has come in place of the one that did.
    asked = {m.asks_for for m in gang.members.values() if m.held_in == job.data_loss.restored}
    missing = set(range(job.spec.size)) - known - asked
    if missing and timers.settling and not _have_all_followed(gang):
        return Wait(
            "etcd has lost data: waiting for the agents to report their seats", timers.settling
        )

    moves = [Move(seat, None) for seat in seats.values() if seat.agent not in gang.seats]
    if len(moves) > MAX_MOVES:
        return Decision(job, moves=tuple(moves[:MAX_MOVES]))
    what = "etcd has been taken over" if gang.takeover else "etcd had lost data"
    reason = (
        f"{what}. The job's record and {len(seats)} of {job.spec.size} seats have been restored."
    )
    event = Event(type="restored", round=job.round, message=reason)
    job = job.replace(data_loss={"restoring": False}, reason=reason)
    return Decision(job, moves=tuple(moves), events=(event,))


def _have_all_followed(gang: Gang) -> bool:
    """After a takeover it is known how many agents there are to wait for."""
    if (takeover := gang.takeover) is None:
        return False
    answered = (m for m in gang.members.values() if m.held_in == gang.job.data_loss.restored)
    return sum(member.etcd.followed == takeover.number for member in answered) >= takeover.followers
