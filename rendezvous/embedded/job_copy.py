"""A small copy of the job, which a scheduler keeps in case all agents and their etcd are lost."""

from collections.abc import Collection
from typing import Any, TypeVar, get_args

from rendezvous.keys import Keys
from rendezvous.records.account import LastSeen
from rendezvous.records.agents import RoundProgress, Seat
from rendezvous.records.bad_steps import BadStep, ScriptError, StepHistory, Suspect
from rendezvous.records.base import Endpoint, FrozenModel, Record
from rendezvous.records.code import Code, CodeDigests
from rendezvous.records.faults import AllocationEnd, Fault, stop_for
from rendezvous.records.job import (
    Delivered,
    Job,
    Lineage,
    RestartCounters,
    SeatLayout,
    Shutdown,
    TrainingProgress,
    Verdict,
)
from rendezvous.records.nodes import ExcludedFor, Exclusion, NetworkTest, Straggler
from rendezvous.records.pauses import Guess
from rendezvous.records.spec import JobSpec, Task, TaskArguments
from rendezvous.records.state import JobState, ResumeChecks, SaveRequest, SnapshotKey, StateProgress
from rendezvous.store import Put, Store, write_in_batches

# This many seats are enough to find out what killed the agents. The rest are assigned afresh.
KEPT_SEATS = 16
KEPT_EXCLUSIONS = 256

M = TypeVar("M", bound=FrozenModel)

# The only fields whose text is copied: names, ids, digests, and the words of an operator or a
# scheduler. Any other text may quote a worker, so a new field is left out until it is listed here.
_COPIED_TEXT: dict[type[FrozenModel], set[str]] = {
    AllocationEnd: {"reason"},
    BadStep: {"inputs"},
    Code: {"written", "changed"},
    CodeDigests: {"source", "configuration"},
    Endpoint: {"address"},
    Exclusion: {"node", "ordered_by"},
    Fault: {"agent", "node", "matches", "ordered_by"},
    ExcludedFor: {"fingerprint"},
    Guess: {"places", "node"},
    Job: {"run", "rule", "nodes"},
    SeatLayout: {"role_sizes"},
    Lineage: {"epoch"},
    ResumeChecks: {"exact_on"},
    SaveRequest: {"version", "host"},
    ScriptError: {"fingerprint"},
    Seat: {"agent", "node", "address", "handle", "command", "failure_domain"},
    Shutdown: {"ordered_to_stop"},
    SnapshotKey: {"key_id", "node", "address"},
    StepHistory: {"excluded_for_drift"},
    Straggler: {"node"},
    Suspect: {"node"},
    RestartCounters: {"last_error"},
    Task: {"role", "script"},
    TaskArguments: {"common", "varying"},
    JobSpec: {"version", "submission", "command", "source", "configuration", "policy", "queued_as"},
    Verdict: {"run"},
}
_SEE_LOGS = "the details are in the logs of the earlier agents"
# Placeholders for texts that users see, so that leaving a text out does not hide its warning.
_SUBSTITUTES: dict[tuple[type[FrozenModel], str], str] = {
    (Code, "failed_update"): f"AN UPDATE WAS UNDONE, so the previous code runs; {_SEE_LOGS}.",
    (Exclusion, "reason"): f"a fault was found on it; {_SEE_LOGS}",
    (Fault, "error"): _SEE_LOGS,
    (
        SeatLayout,
        "other_arguments",
    ): f"a seat has had OTHER ARGUMENTS than at the launch; {_SEE_LOGS}.",
    (TrainingProgress, "started_over"): f"the training has STARTED OVER; {_SEE_LOGS}.",
    (JobState, "loss"): f"STATE WAS LOST; {_SEE_LOGS}.",
    (JobState, "missed_save"): f"THE LAST SAVE HAS FAILED; {_SEE_LOGS}.",
    (JobState, "stall"): f"the snapshots have stalled; {_SEE_LOGS}.",
    (NetworkTest, "bad_nodes"): f"a test of its links has failed; {_SEE_LOGS}",
    (ResumeChecks, "warning"): f"a resume was NOT EXACT; {_SEE_LOGS}.",
    (SaveRequest, "error"): _SEE_LOGS,
    (StateProgress, "stall"): f"the snapshots have stalled; {_SEE_LOGS}.",
    (StepHistory, "replicas_differ"): f"REPLICAS DIFFER, and are no longer compared; {_SEE_LOGS}.",
    (Verdict, "reason"): f"the job has ended; {_SEE_LOGS}.",
}


class JobCopy(Record):
    """Holds no text from a worker, because more people can read this copy than the etcd."""

    job_id: str
    job: Job
    saved_by: str = ""  # the handle of the agent that made the copy
    seats: tuple[Seat, ...] = ()
    exclusions: tuple[Exclusion, ...] = ()
    last_seen: LastSeen | None = None  # with `progress`, for the job's time accounting
    progress: RoundProgress | None = None

    @classmethod
    async def read(cls, store: Store, keys: Keys, *, is_suspended: bool) -> "JobCopy | None":
        found = await store.read(keys.job, keys.last_seen, keys.seats, limit=KEPT_SEATS)
        excluded = await store.read(keys.exclusions, limit=KEPT_EXCLUSIONS)
        if (job := found.readable(keys.job, Job)) is None or job.data_loss.restoring:
            return None
        if is_suspended and job.phase in ("running", "restarting"):
            job = job.replace(phase="restarting", cause=stop_for("suspended"))
        seats = (found.readable(key, Seat) for key in found.under(keys.seats) if _is_live(job))
        exclusions = (excluded.readable(key, Exclusion) for key in excluded.entries)
        progress = keys.round_progress(job.round)
        last_progress = (await store.read(progress)).readable(progress, RoundProgress)
        last_seen = found.readable(keys.last_seen, LastSeen)
        return cls(
            job_id=keys.job_id,
            job=_public_job(job),
            seats=tuple(_public(seat) for seat in seats if seat),
            exclusions=tuple(_public_exclusion(one) for one in exclusions if one),
            last_seen=last_seen and _public(last_seen),
            progress=last_progress and _public(last_progress),
        )

    async def write(self, store: Store, keys: Keys, ended: Collection[Seat]) -> None:
        """Fill an empty store. Write only the seats whose agents are known to have `ended`.

        A surviving agent has newer records, so the job waits for that agent to restore them.
        """
        records: dict[str, Record | None] = {
            **{keys.exclusion(exclusion.node): exclusion for exclusion in self.exclusions},
            **{keys.seat(seat.agent): seat for seat in ended},
            keys.last_seen: self.last_seen,
            keys.round_progress(self.job.round): self.progress,
            keys.delivered: Delivered(events=self.job.changes.events),
            keys.job: self.job.replace(
                changes={"serial": 0}, data_loss={"restoring": _is_live(self.job)}
            ),
        }
        puts = [Put(key, record.encode()) for key, record in records.items() if record]
        await write_in_batches(store, puts, {})


def _is_live(job: Job) -> bool:
    """Whether the round still awaits a restart decision, for which its seats are evidence."""
    is_suspended = job.cause and job.cause.stop_reason in ("suspended", "requeued")
    return job.phase == "running" or (job.phase == "restarting" and not is_suspended)


def _public_job(job: Job) -> Job:
    """Strip the job's text, and rebuild `outcome` and `reason` from the stripped cause."""
    public = _public(job)
    outcome = "the last round ended" + (f": {public.cause}" if public.cause else "")
    if job.verdict:
        how = "was stopped" if job.phase == "stopped" else job.phase
        reason = f"the job {how}: {public.cause}." if public.cause else f"the job {how}."
    else:
        reason = f"the job resumes from the scheduler's copy of round {job.round}."
    return public.replace(outcome=outcome if job.outcome else "", reason=reason)


def _public_exclusion(exclusion: Exclusion) -> Exclusion:
    public = _public(exclusion)
    is_operators = exclusion.order and not exclusion.ordered_by
    return public.replace(reason=exclusion.reason) if is_operators else public


def _public(model: M) -> M:
    """Return the model with no text at any depth, except that of `_COPIED_TEXT`."""
    kind, changes = type(model), dict[str, Any]()
    for name, field in kind.model_fields.items():
        value = getattr(model, name)
        if name in _COPIED_TEXT.get(kind, ()) or not _can_hold_text(field.annotation):
            changes[name] = _with_public_models(value)
        elif value and (substitute := _SUBSTITUTES.get((kind, name))):
            is_by_node = isinstance(value, dict)
            changes[name] = dict.fromkeys(value, substitute) if is_by_node else substitute
        elif value:
            changes[name] = type(value)()  # empty
    return model.replace(**changes)


def _with_public_models(value: object) -> object:
    if isinstance(value, FrozenModel):
        return _public(value)
    if isinstance(value, tuple | list):
        return type(value)(map(_with_public_models, value))
    if isinstance(value, dict):
        return {key: _with_public_models(item) for key, item in value.items()}
    return value


def _can_hold_text(annotation: object) -> bool:
    """False for a `Literal`, and for a nested model, whose fields are checked separately."""
    return annotation in (str, Any) or any(map(_can_hold_text, get_args(annotation)))
