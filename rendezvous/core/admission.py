"""Pure: what becomes of an agent that arrives at a job id."""

from dataclasses import dataclass

from rendezvous.core import allocation, arguments
from rendezvous.records.account import Account
from rendezvous.records.agents import AgentRecord, Claim
from rendezvous.records.job import Job, Lineage
from rendezvous.records.spec import JobSpec
from rendezvous.util.text import abridged, counted


@dataclass(frozen=True)
class Observed:
    """What a newcomer reads from the store. Its size does not depend on the size of the gang."""

    job: Job | None = None
    has_members: bool = False
    is_recent: bool = False
    arbiter: str | None = None
    claim: Claim | None = None  # on the seat that the newcomer asks for
    # A scheduler may have started the newcomer, and has had no agent there that got the verdict.
    may_be_late: bool = False
    time: float = 0.0  # on the newcomer's wall clock


@dataclass(frozen=True)
class Join:
    job: Job
    remark: str = ""


@dataclass(frozen=True)
class Resume(Join):
    """Resume a run that all its agents have left."""


@dataclass(frozen=True)
class Requeue(Resume):
    """Go on with a run in the next allocation that its scheduler has given it."""


@dataclass(frozen=True)
class Begin(Join):
    """Archive the last run, if there is one, and start another."""


@dataclass(frozen=True)
class Replay:
    """The scheduler has started this agent late, or once more, and the run's verdict stands."""

    job: Job


@dataclass(frozen=True)
class Obstacle:
    """A reason not to join yet. The newcomer waits for it to pass.

    An agent that was killed stays registered until its lease ends, and must not cause a refusal. So
    the newcomer gives up early only if the agent `blocker` shows that it is alive.
    """

    problem: str
    fix: str
    blocker: str | None = None


def admit(observed: Observed, spec: JobSpec, newcomer: AgentRecord) -> Join | Replay | Obstacle:
    job = observed.job
    account = Account(launched=observed.time, until=observed.time)
    fresh = Job(
        run=newcomer.agent, spec=spec, account=account, lineage=Lineage(epoch=newcomer.agent)
    )
    if job is None:
        return Begin(fresh)
    lineage = job.lineage.replace(generation=job.lineage.generation + 1, previous=job.verdict)
    fresh = fresh.replace(lineage=lineage)
    if allocation.is_requeue(job, spec) and (
        not job.layout.tasks or newcomer.task in job.layout.tasks
    ):
        if observed.has_members:
            return Obstacle("its agents from before the requeue are still there", _ANOTHER_ID)
        return Requeue(allocation.requeued(job, spec, observed.time), "it resumes after a requeue")
    if job.verdict:
        if observed.may_be_late and _belongs_to(job, spec, newcomer):
            return Replay(job)
        if observed.has_members:
            return Obstacle("the agents of its last run are still there", _ANOTHER_ID)
        return Begin(fresh, f"its last run has ended ({job.phase}), so this begins a new run")
    if observed.has_members:
        return _obstacle(observed, job, spec, newcomer) or Join(job)
    # A pod that the scheduler has started resumes the run, and waits for the edit to be undone.
    if _is_edited(job, spec) and not (newcomer.handle and spec.submission):
        return Begin(fresh, "the script has changed since its last run, so this begins a new run")
    if _may_resume(observed, job, spec, newcomer):
        remark = f"all its agents had left, so this resumes it after {_restarts(job)}"
        resumed = job.replace(spec=spec, resumed_at=observed.time, snapshot_key=None)
        return Resume(resumed, remark)
    is_alike = job.spec.launch_line == spec.launch_line
    why = "too long ago" if is_alike else "by another command or submission"
    return Begin(fresh, f"its last run was left unfinished {why}, so this begins a new run")


_ANOTHER_ID = "If this is another job, give it another --rdzv-id."


def _obstacle(
    observed: Observed, job: Job, spec: JobSpec, newcomer: AgentRecord
) -> Obstacle | None:
    if job.spec.submission != spec.submission:
        # There is no blocker here, because live agents are no reason to give up: a scheduler often
        # starts the next submission while the last is still being stopped.
        theirs, ours = (t.submission or "none" for t in (job.spec, spec))
        return Obstacle(
            f"it is in use by another submission ({theirs}; this agent's is {ours})",
            f"To join that one, pass the same --rdzv-conf submission=. {_ANOTHER_ID}",
        )
    if job.spec.version != spec.version:
        return Obstacle(
            f"it runs torchrun-resilient {job.spec.version}, and this agent has {spec.version}",
            f"Install {job.spec.version} on this node. To change the job's version, end all its "
            f"agents and start them again. {_ANOTHER_ID}",
            observed.arbiter,
        )
    if problem := _difference(job, spec):
        fix = f"Start every agent of a job with the same flags and policy. {_ANOTHER_ID}"
        return Obstacle(problem, fix, observed.arbiter)
    if problem := arguments.misfit(job, newcomer):
        return Obstacle(problem, arguments.FIX, observed.arbiter)
    if observed.claim:
        return Obstacle(
            f"an agent on {observed.claim.node} has already asked for seat {newcomer.asks_for}",
            "Give each agent its own --node-rank, or leave that flag out.",
            observed.claim.agent,
        )
    return None


def _difference(job: Job, ours: JobSpec) -> str | None:
    theirs = job.spec
    if theirs.size != ours.size:
        return f"it has --nnodes {theirs.size}, and this agent has --nnodes {ours.size}"
    if bool(theirs.workers_per_seat) != bool(ours.workers_per_seat):
        return "it would mix standard torchrun's agent with --agent resilient"
    if theirs.workers_per_seat != ours.workers_per_seat:
        return (
            f"it has --nproc-per-node {theirs.workers_per_seat}, "
            f"and this agent has --nproc-per-node {ours.workers_per_seat}"
        )
    # The stored record may be an earlier release's, which had other keys and another `backoff`.
    keys = theirs.policy.keys() & ours.policy.keys()
    if theirs.version != ours.version:
        keys.discard("backoff")
    if differences := [
        f"{key} is {value} in the job and {ours.policy[key]} here"
        for key, value in theirs.policy.items()
        if key in keys and ours.policy[key] != value
    ]:
        return f"it has another restart policy ({abridged(differences, most=8)})"
    return None


def _belongs_to(job: Job, spec: JobSpec, newcomer: AgentRecord) -> bool:
    """Whether the newcomer is of the job's own submission, and could have had a seat in it."""
    is_same = bool(spec.submission) and _same(job.spec, spec, "submission")
    has_its_arguments = bool(job.layout.arguments) or _same(job.spec, spec, "command")
    is_misfit = _difference(job, spec) or arguments.misfit(job, newcomer)
    return is_same and has_its_arguments and not is_misfit


def _is_edited(job: Job, spec: JobSpec) -> bool:
    """Whether the newcomer's files differ from the job's. Other tasks may have other files."""
    if not (job.spec.source and spec.source and _same(job.spec, spec, "version")):
        return False  # Another release makes other digests, or none.
    if _same(job.spec, spec, "command"):
        return not _same(job.spec, spec, "source", "configuration")
    return len(job.layout.tasks) <= 1 and not _same(job.spec, spec, "source")


def _may_resume(observed: Observed, job: Job, spec: JobSpec, newcomer: AgentRecord) -> bool:
    if not _same(job.spec, spec, "submission", "size", "workers_per_seat"):
        return False
    if arguments.misfit(job, newcomer):
        return False
    return bool(spec.submission) or (observed.is_recent and _same(job.spec, spec, "command"))


def _same(theirs: JobSpec, ours: JobSpec, *fields: str) -> bool:
    return all(getattr(theirs, field) == getattr(ours, field) for field in fields)


def _restarts(job: Job) -> str:
    return counted(job.restarts, "restart")
