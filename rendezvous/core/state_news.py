"""Pure: records and announces what seat 0 reports about the script's `State`."""

from rendezvous.core.gang import Decision, Gang
from rendezvous.records.agents import RoundProgress
from rendezvous.records.job import Event, Job
from rendezvous.records.state import StateProgress

# Every change of the job's record goes to every agent, so small changes are ignored.
_NOTABLE_GROWTH = 1.25
_NOTABLE_SECONDS = 5.0
_NOTABLE_BYTES = 16 << 20


def announce(gang: Gang) -> Decision | None:
    if gang.progress is None or gang.job.phase == "waiting":
        return None
    if first_step := _first_step(gang, gang.progress):
        return first_step
    if (seen := gang.progress.state) is None:
        return None
    return _stall(gang.job, seen) or _save_time(gang.job, seen) or _buffer_sizes(gang.job, seen)


def _first_step(gang: Gang, progress: RoundProgress) -> Decision | None:
    """Note where the job has gone on after a requeue, and say if that has cost steps."""
    job, state = gang.job, gang.job.state
    if not job.spec.requeues or state.first_step is not None or not gang.seats:
        return None
    first = progress.state.first_step if progress.state else None
    if first is None and progress.trainer_step:
        first = 0 if progress.trainer_began_afresh else progress.trainer_step
    if first is None:
        return None
    reached, state = state.before_requeue, state.replace(first_step=first, before_requeue=0)
    if first >= reached:
        return Decision(job.replace(state=state))
    fix = "" if state.has_folder else " Give the State a checkpoint_dir."
    message = (
        f"STATE WAS LOST in a requeue: the job had reached step {reached}, and round {job.round} "
        f"{'resumes' if first else 'starts again'} from step {first}.{fix}"
    )
    event = Event(type="state_lost", round=job.round, message=message)
    return Decision(job.replace(state=state.replace(loss=message)), events=(event,))


def _stall(job: Job, seen: StateProgress) -> Decision | None:
    if seen.stall and not job.state.stall:
        event = Event(type="snapshots_stalled", round=job.round, message=seen.stall)
        return Decision(job.replace(state=job.state.replace(stall=seen.stall)), events=(event,))
    if job.state.stall and seen.is_restored and not seen.stall:
        return Decision(job.replace(state=job.state.replace(stall="")))
    return None


def _save_time(job: Job, seen: StateProgress) -> Decision | None:
    """Record how long a save takes, so that agents stop early enough before a time limit."""
    notable = max(_NOTABLE_SECONDS, _NOTABLE_GROWTH * job.state.save_seconds)
    if seen.save_seconds <= notable:
        return None
    return Decision(job.replace(state=job.state.replace(save_seconds=seen.save_seconds)))


def _buffer_sizes(job: Job, seen: StateProgress) -> Decision | None:
    """Record how much memory snapshots take, once a copy has arrived too. It only ever rises."""
    known, sizes = job.state.buffer_sizes, seen.buffer_sizes
    notable = max(_NOTABLE_BYTES, _NOTABLE_GROWTH * (known.own + known.copies))
    if not seen.is_restored or sizes.own + sizes.copies <= notable:
        return None
    return Decision(job.replace(state=job.state.replace(buffer_sizes=sizes)))
