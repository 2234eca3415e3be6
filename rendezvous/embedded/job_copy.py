"""A small copy of the job that a scheduler keeps, for when all agents and their etcd go at once."""

from collections.abc import Collection

from rendezvous.core.blame import SUSPENSION
from rendezvous.keys import Keys
from rendezvous.records import Delivered, Exclusion, Job, LastSeen, Record, RoundProgress, Seat
from rendezvous.store import Put, Store, write_in_batches

# Enough to tell what has ended the agents. The others' seats are given out anew.
KEPT_SEATS = 16
KEPT_EXCLUSIONS = 256


class JobCopy(Record):
    """It holds no traceback, as more people can read it than can read the etcd."""

    job_id: str
    job: Job
    saved_by: str = ""  # the handle of that agent
    seats: tuple[Seat, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    last_seen: LastSeen | None = None  # this and `progress` are for the account of the time
    progress: RoundProgress | None = None

    @classmethod
    async def read(cls, store: Store, keys: Keys, *, is_suspended: bool) -> "JobCopy | None":
        found = await store.read(keys.job, keys.last_seen, keys.seats, limit=KEPT_SEATS)
        excluded = await store.read(keys.exclusions, limit=KEPT_EXCLUSIONS)
        if (job := found.readable(keys.job, Job)) is None or job.restoring:
            return None
        if is_suspended and job.phase in ("running", "restarting"):
            job = job.replace(phase="restarting", cause=SUSPENSION)
        seats = (found.readable(key, Seat) for key in found.under(keys.seats) if _is_live(job))
        exclusions = (excluded.readable(key, Exclusion) for key in excluded.entries)
        progress = keys.round_progress(job.round)
        return cls(
            job_id=keys.job_id,
            job=job.replace(cause=job.cause and job.cause.replace(detail=""), moved=()),
            seats=tuple(seat for seat in seats if seat),
            exclusions=tuple(one.replace(aliases=()) for one in exclusions if one),
            last_seen=found.readable(keys.last_seen, LastSeen),
            progress=(await store.read(progress)).readable(progress, RoundProgress),
        )

    async def write(self, store: Store, keys: Keys, ended: Collection[Seat]) -> None:
        """Fill an empty store. Only the seats whose agents are known to have `ended` go in.

        An agent that has survived has a later record, and is waited for to put that back.
        """
        records: dict[str, Record | None] = {
            **{keys.exclusion(exclusion.node): exclusion for exclusion in self.exclusions},
            **{keys.seat(seat.agent): seat for seat in ended},
            keys.last_seen: self.last_seen,
            keys.round_progress(self.job.round): self.progress,
            keys.delivered: Delivered(events=self.job.events),
            keys.job: self.job.replace(serial=0, restoring=_is_live(self.job)),
        }
        puts = [Put(key, record.encode()) for key, record in records.items() if record]
        await write_in_batches(store, puts, {})


def _is_live(job: Job) -> bool:
    """Whether its round has yet to be ruled on, for a cause that its seats may tell."""
    is_suspended = bool(job.cause and job.cause.suspended)
    return job.phase == "running" or (job.phase == "restarting" and not is_suspended)
