"""Everything that is stored, as validated JSON.

Readers ignore fields that they do not know, so a field with a default can be added without
changing `FORMAT`. So can a type of event, as an event that cannot be read is passed over. Any other
change needs a new format, and a migration from this one.
"""

import json
import shlex
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rendezvous.errors import NewerFormatError, RecordError
from rendezvous.util.text import signal_name

FORMAT = 1

Phase = Literal["waiting", "running", "restarting", "succeeded", "failed", "stopped"]
Cause = Literal["crash", "hang", "node_lost", "preempted", "hardware"]
Order = Literal["mark-dead", "drain", "restart", "stop"]  # an operator's
# A worker is "stopped" by SIGSTOP, "silent" as it holds the GIL, "outside" any collective,
# "waiting" in one, or has "ended".
State = Literal["stopped", "silent", "outside", "waiting", "ended"]
Backend = Literal["nccl", "gloo", "default"]  # "default": the script leaves it to torch
# The classes of the account of a run's time. `core.account` says what each holds.
TimeClass = Literal["training", "starting", "unnoticed", "stopping", "waiting", "down", "redone"]
Count = Annotated[int, Field(ge=0)]
Port = Annotated[int, Field(ge=0, le=65535)]
Signal = Annotated[int, Field(ge=1, le=64)]

P = TypeVar("P", bound="FrozenModel")
R = TypeVar("R", bound="Record")


class FrozenModel(BaseModel):
    """The base of a record, and of the parts that it is made of."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, allow_inf_nan=False, populate_by_name=True
    )

    def replace(self: P, **changes: Any) -> P:
        """Return a copy with these fields changed. The values are not validated."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}")
        return self.model_copy(update=changes)


class Record(FrozenModel):
    """The value of one key."""

    format: Annotated[int, Field(ge=FORMAT, le=FORMAT)] = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_none=True, by_alias=True).encode()

    @classmethod
    def decode(cls: type[R], key: str, value: bytes) -> R:
        try:
            return cls.model_validate_json(value)
        except ValidationError as error:
            raise _why_unreadable(key, value, error) from None


def _why_unreadable(key: str, value: bytes, error: ValidationError) -> RecordError:
    if any(problem["loc"] == ("format",) for problem in error.errors()):
        return NewerFormatError(
            f"the record {key} has format {json.loads(value)['format']!r:.20}, and this version "
            f"reads format {FORMAT}. Upgrade torchrun-resilient, or use another --rdzv-id."
        )
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"])) or "the value"
    return RecordError(
        f"the record {key} is corrupt ({where}: {first['msg']}). "
        "Delete that key, or use another --rdzv-id."
    )


class Task(FrozenModel):
    """What an agent runs. A seat passes only between agents with the same task."""

    role: str
    script: str


class TaskArguments(FrozenModel):
    """What the seats of one task gave their script in the first round."""

    task: Task
    common: dict[str, str]  # as in `AgentRecord.arguments`
    varying: tuple[str, ...]  # the names of those that differed between the seats


class JobSpec(FrozenModel):
    """What a run was launched with."""

    size: Annotated[int, Field(ge=1)]
    workers_per_seat: Count  # 0 under the stock agent, which does not say
    version: str = "0.1.0"  # of torchrun-resilient, which up to that release did not store it
    submission: str | None = None
    command: str = ""  # a digest, because the script's arguments may hold secrets
    source: str = ""  # a digest of the script's text, with the modules beside it that it imports
    configuration: str = ""  # and one of the files that its arguments name
    # A summary of the policy. It is only compared with a newcomer's, and never acted on.
    policy: dict[str, str] = Field(default_factory=dict)
    # The scheduler's name for the job, which a requeue keeps though it is a new submission.
    queued_as: str = ""
    requeues: Count = 0

    @property
    def launch_line(self) -> "JobSpec":
        """These terms without what people change while a job runs: files and the installation."""
        return self.replace(source="", configuration="", version="")


class Fault(FrozenModel):
    """One agent's report, or its disappearance."""

    kind: Cause
    agent: str = ""  # this, `node` and `seat` are unset if no seat in particular failed
    node: str = ""
    seat: Count = 0
    rank: Count | None = None
    exit_code: int | None = None
    signal: Signal | None = None
    error: str = ""  # one line
    detail: str = ""  # the traceback, or the end of the error output
    victim: bool = False  # it only saw a peer go
    timed_out: bool = False  # it is a victim that waited for a collective in vain
    user_code: bool = False  # the script is wrong, not the node
    mistake: bool = False  # and it is no OSError, which may pass by itself
    # This error is known to hit every node at once, or has been seen on most, or follows its seat.
    widespread: bool = False
    network: bool = False  # it is trouble with a connection, of which either end may be the bad one
    slow: bool = False  # nothing has failed: the round is stopped to replace a straggler
    suspended: bool = False  # nothing has failed: the scheduler has suspended the whole job
    other_outputs: bool = False  # nothing has failed: a repeated step has come out differently
    fatal: bool = False  # no restart can help, or the stock agent has given up
    advice: str = ""  # what to do about it, if that is known and is not to restart more often
    matches: tuple[str, ...] = ()  # the policy's patterns that its error output matched
    order: Order | None = None
    ordered_by: str | None = None  # as in `Exclusion`
    unnoticed: float = 0.0  # about how many seconds it had lasted when it was noticed

    def __str__(self) -> str:
        if self.order in ("restart", "stop"):
            what = f"an operator ordered a {self.order}"
        elif self.order:
            how = "marked dead" if self.order == "mark-dead" else "drained"
            who = self.ordered_by or "an operator"
            what = f"node {self.node} (seat {self.seat}) was {how} by {who}"
        elif self.suspended:
            return self.error or "the job was suspended"
        elif self.other_outputs:
            return self.error
        elif self.slow:
            what = f"rank {self.rank} on {self.node} was slow"
        elif self.kind == "node_lost":
            who = f"node {self.node} (seat {self.seat})" if self.node else f"seat {self.seat}"
            what = f"{who} was lost"
        elif self.kind == "hang":
            what = "the gang hung" if self.victim else f"rank {self.rank} on {self.node} hung"
        elif self.kind == "preempted":
            by = f" by {signal_name(self.signal)}" if self.signal else ""
            what = f"the agent on {self.node} (seat {self.seat}) was told to stop{by}"
        elif self.rank is None:
            what = f"seat {self.seat} on {self.node} failed"
        elif self.signal:
            what = f"rank {self.rank} on {self.node} exited with {signal_name(self.signal)}"
        elif self.exit_code is not None:
            what = f"rank {self.rank} on {self.node} exited with code {self.exit_code}"
        else:
            what = f"rank {self.rank} on {self.node} failed"
        if self.kind == "hardware":
            what += " after a hardware fault"
        return f"{what} ({self.error})" if self.error else what


class RankState(FrozenModel):
    """Where one rank was when its round seemed to hang."""

    rank: Count
    state: State
    counts: dict[str, int] = Field(default_factory=dict)  # collectives entered, by process group
    device_stuck: bool = False  # its GPU does not get to the collectives that it was given
    stack: str = ""
    saved: str | None = None  # the file, on its node, that has all its stacks


class RestartCounters(FrozenModel):
    """What the restart policy remembers from one round to the next."""

    budget_used: Count = 0
    in_a_row: Count = 0  # restarts since a round last lasted long, preemptions aside
    last_error: str = ""  # names the user-code error that ended the last round, if one did
    repeats: Count = 0  # the rounds in a row that it has ended
    longest_work: float = 0.0  # the most seconds that the workers of one round have trained for
    failed_at_once: Count = 0  # the rounds in a row that have ended much sooner than that
    outages: Count = 0  # the rounds in a row that have ended in an error that an outage could cause


class Endpoint(FrozenModel):
    address: str
    port: Port


class CodeDigests(FrozenModel):
    source: str = ""  # of the script, and the modules that its import statements lead to
    configuration: str = ""  # of the files that the command line names


class CodeOrigin(FrozenModel):
    """Where an agent gets the files of one task."""

    task: Task
    digests: CodeDigests  # One is empty if the seats differed in it. Each node then uses its own.
    server: Endpoint | None = None  # an agent that has the files
    modules: Count = 0  # how many that agent has, which rises as its workers import more


class CodeVersion(FrozenModel):
    """The user's files, as the seats have read them when a round started."""

    round: Count
    origins: tuple[CodeOrigin, ...] = ()  # empty until every seat has read them

    def origin_of(self, task: Task) -> CodeOrigin | None:
        return next((origin for origin in self.origins if origin.task == task), None)


class Update(FrozenModel):
    """Edited code that is on trial."""

    previous: CodeVersion
    step: Count  # that the previous code had reached


class Undo(FrozenModel):
    """The state that the next round discards: what a version made of `step` during its trial."""

    version: Count
    step: Count


class Code(FrozenModel):
    """Which of the user's code a run runs. See `core.code` and `core.updates`."""

    current: CodeVersion | None = None
    is_outdated: bool = False  # An operator wants the next round to read the files again.
    update: Update | None = None
    undo: Undo | None = None
    failed_update: str = ""  # the warning, until a later update has passed
    written: tuple[str, ...] = ()  # files that the job itself writes, which are never kept
    changed: tuple[str, ...] = ()  # files that could not be kept, for which the job waits


class HeldCode(FrozenModel):
    """What one agent has of the user's code. `written` and `changed` are as in `Code`."""

    port: Port = 0  # where other agents fetch it
    versions: tuple[Count, ...] = ()  # by their rounds
    # These three describe the job's current version.
    digests: CodeDigests = CodeDigests()
    modules: Count = 0
    is_edited: bool = False  # The current version differs from the previous one.
    written: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()


class Stop(FrozenModel):
    """How the workers of a round are to be stopped."""

    signal: Signal = 15
    planned: bool = False


class AllocationEnd(FrozenModel):
    """Why a job cannot go on with the nodes that its scheduler has given it."""

    reason: str
    requeue: bool = False  # it could go on with others
    is_signalled: bool = False  # the scheduler signals every process, and will soon kill it
    is_time_limit: bool = False
    grace: float | None = None  # the most that workers can be given


class Verdict(FrozenModel):
    run: str
    succeeded: bool
    reason: str


class NetworkTest(FrozenModel):
    """Orders the agents to test their links, while a round is being stopped."""

    number: Count
    began: float  # in seconds since the stop was ordered
    backend: Backend | None = None  # of a collective. Without one, the agents' own TCP is tested.
    is_over: bool = False
    bad_nodes: dict[str, str] = Field(default_factory=dict)  # each with what is wrong


class HealthComparison(FrozenModel):
    """Orders health checks, to learn whether one that has failed does so everywhere.

    The numbers are values of `Job.serial`.
    """

    asked: Count  # every agent without workers is to begin a check after this
    passed_elsewhere: Count = 0  # those whose check fails are to begin another after this
    is_patient: bool = False  # their nodes are excluded only if it keeps failing
    is_everywhere: bool = False


class Blame(FrozenModel):
    """The fault that a node was excluded for."""

    node: str
    seat: Count
    fingerprint: Annotated[str, Field(alias="wording")]  # a digest


class Failures(FrozenModel):
    """Of a node that has been blamed for every round since it got a seat."""

    times: Count
    has_trained: bool


class Straggler(FrozenModel):
    """A rank that the others were seen to wait for."""

    node: str
    seat: Count
    rank: Count
    round: Count  # the last in which it was
    goes_with: Literal["node", "seat"] | None = None  # known once the seat has moved


class Resume(FrozenModel):
    """What a round has restored, and how the step that it has repeated compares with the first."""

    step: Count
    source: str  # "memory", or a checkpoint's path
    resumed: Literal["exact", "inexact", "unchecked"]
    hardware: str = ""  # on which it was exact: the model of GPU, or "CPU"
    difference: str = ""  # what differs, and what to restore
    has_other_outputs: bool = False  # although the inputs were the same
    has_halted: bool = False  # for that reason, the workers wait for the round to be ended


class ResumeChecks(FrozenModel):
    """What a run has learned from its resumes."""

    exact_on: tuple[str, ...] = ()  # the hardware on which one has been exact
    is_retrying: bool = False  # A resume gave other outputs, so the next uses cold workers.
    needs_cold_starts: bool = False  # Such a try has cured that.
    outputs_vary: bool = False  # Such a try has not, and the job has gone on. No other is made.
    last_inexact_round: Count = 0
    inexact_resumes: Count = 0  # that the job has gone on from
    warning: str = ""  # of the last of those


class TimedStep(FrozenModel):
    step: Count
    time: float | None = None  # on an agent's wall clock; None for a checkpoint that was only found
    # The round, and which of the script's States. Later news counts, even if the step is lower.
    seen_in: tuple[Count, Count] = (0, 0)


class StateProgress(FrozenModel):
    """What one agent has seen of the script's `State`."""

    first_step: Count | None = None  # that the present round has restored or begun with
    snapshot: TimedStep | None = None  # the latest
    checkpoint: TimedStep | None = None  # the latest. Only rank 0's agent learns of each.
    has_folder: bool = False  # for checkpoints
    save_seconds: float = 0.0  # the longest that a save has taken
    stall: str = ""  # a sentence, for as long as training goes on without snapshots

    @property
    def is_restored(self) -> bool:
        """True once a second snapshot shows that the first is on every rank, with its copies."""
        first, latest = self.first_step, self.snapshot
        return first is not None and latest is not None and latest.step != first


class HeldSnapshot(FrozenModel):
    """A snapshot of all ranks of one seat. The agent may have it as its own or as a copy."""

    seat: Count
    version: str
    step: Count
    update: Count = 0  # the version of the code that has taken it, if that was on trial


class SaveAnswer(FrozenModel):
    """An agent has done its part of a `SaveRequest`, or has given up."""

    number: Count
    error: str = ""


class HeldState(FrozenModel):
    """What an agent has of the script's `State`, as of the last time that its workers stopped."""

    snapshots: tuple[HeldSnapshot, ...] = ()
    progress: StateProgress = StateProgress()
    has_unfinished_save: bool = False  # The end of the round has cut a save short.


class SaveRequest(FrozenModel):
    """Orders the agents to save a snapshot while no workers run."""

    number: Count
    round: Count  # the one that would come next
    version: str
    step: Count
    host: str  # the agent that serves the store in which they meet
    store: Endpoint
    # The job is about to end, or waits for a node, or restarts too often for a save to finish.
    purpose: Literal["end", "wait", "overdue"]
    is_open: bool = True
    error: str = ""


class JobState(FrozenModel):
    """What has become of the script's `State`. See `core.saving` and `core.handover`."""

    snapshot: TimedStep | None = None
    checkpoint: TimedStep | None = None
    has_folder: bool = False
    save_seconds: float = 0.0
    request: SaveRequest | None = None  # the latest
    unfinished_saves: Count = 0  # rounds that have cut a save short, since one was completed
    failed_requests: Count = 0  # in a row
    released: Count = 0  # Agents that had asked to leave by this `Job.serial` may do so.
    shares_nodes: bool = False  # Some node has several seats.
    before_requeue: Count = 0  # the step that was reached, until the job has restored again
    first_step: Count | None = None  # after the latest requeue, once that is known
    # Warnings.
    stall: str = ""
    loss: str = ""
    missed_save: str = ""


class Work(FrozenModel):
    """What one seat's workers have done in a round. Times are in seconds since the round began."""

    began: float | None = None  # to train
    redone_until: float = 0.0  # when they last came to a step that an earlier round had done
    halted: float | None = None  # their last progress, if that is unusually long ago or the end
    furthest_step: Count = 0  # that they, or an earlier round, have done


class Span(FrozenModel):
    """A stretch of the wall clock that is all in one class."""

    kind: TimeClass
    round: Count  # the one that trained, or whose end has cost this time. 0 is the launch.
    start: float
    end: float


class Account(FrozenModel):
    """Where a run's time has gone. Moments are on the arbiters' wall clocks.

    `seconds` always adds up to the time from `launched` to `until`. What came after that is settled
    later, when more is known about it.
    """

    launched: float
    until: float
    seconds: dict[TimeClass, float] = Field(default_factory=dict)
    round_began: float | None = None  # None between rounds
    trained_until: float | None = None  # at the latest, as a fault or a stall has been noticed
    stop_ordered: float | None = None
    down_since: float | None = None  # set if the run had no agent when it ended
    furthest_step: Count = 0  # of the rounds that have ended; 0 if the steps are not known

    @property
    def elapsed(self) -> float:
        return sum(self.seconds.values())

    @property
    def lost(self) -> float:
        return sum(seconds for kind, seconds in self.seconds.items() if kind != "training")


class SnapshotKey(FrozenModel):
    """Which job key guards the job's snapshots, and a node that has it."""

    key_id: str
    node: str
    address: str


class Job(Record):
    """The state of the run. Every agent watches it, so its size does not depend on N."""

    run: str
    spec: Annotated[JobSpec, Field(alias="terms")]
    epoch: str = ""  # random, and new whenever a run begins in an empty store
    generation: Count = 0  # the runs before this one in its epoch
    serial: Count = 0  # how often this record has changed
    moved: tuple[str, ...] = ()  # the agents that got or lost a seat in its last change
    reseating: bool = False  # so many seats are moving that `moved` leaves some out
    restored: Count = 0  # the times that it was put back after the store had lost it
    restoring: bool = False  # the seats have yet to be put back
    exclusions: Count = 0  # how often the exclusions have changed
    phase: Phase = "waiting"
    round: Annotated[int, Field(ge=1)] = 1  # while waiting, the round that is to start
    reason: str = ""  # the last decision, as a sentence for the log
    ruling: str = ""  # how the last round ended, and what was made of that
    master: Endpoint | None = None  # this round's TCPStore
    stop: Stop = Stop()
    cause: Fault | None = None  # provisional while restarting
    rule: str | None = None
    counters: Annotated[RestartCounters, Field(alias="tally")] = RestartCounters()
    pause: float = 0.0  # seconds to wait before this round starts
    short_of_agents: bool = False  # the wait for an agent has been announced for this round
    is_stalled: Annotated[bool, Field(alias="quiet")] = False  # no rank makes progress
    ordered_to_stop: str | None = None  # the reason; an operator's may be empty
    allocation_end: AllocationEnd | None = None
    fresh_from: Count = 0  # agents from before this round are to be re-created
    has_trained: bool = False  # in any round that has ended; see `AgentRecord.has_trained`
    reached: Count = 0  # the last step that the script is known to have committed
    # The last step that a framework's trainer was seen at, until it is known to have started over.
    trainer_step: Count = 0
    started_over: str = ""  # the warning of the last time that it did
    other_arguments: str = ""  # the warning of the last time that a seat's arguments changed
    resume_checks: ResumeChecks = ResumeChecks()
    state: JobState = JobState()
    failed_saves: Count = 0  # of the script's checkpoints, in all rounds
    failed_saves_of_round: Count = 0  # those of them that are in the present round's reports
    snapshot_key: SnapshotKey | None = None  # set only once an agent with another key is there
    blamed: str = ""  # the node that the last round failed on, unless the script was at fault
    suspects: tuple[str, ...] = ()  # nodes, the most recently blamed last
    failing: dict[str, Failures] = Field(default_factory=dict)  # by node
    passed_over: tuple[str, ...] = ()  # nodes that get no seat in this restart unless it is empty
    excluded_for: Blame | None = None  # kept until a round has lasted
    unexplained: Count = 0  # the last round with no clear culprit, until a bad link is found
    next_swap: Count = 0  # the first seat to go to a spare after such a round
    network_test: NetworkTest | None = None
    health_comparison: HealthComparison | None = None
    stragglers: tuple[Straggler, ...] = ()
    tasks: tuple[Task, ...] = ()  # known once the first round has started
    arguments: tuple[TaskArguments, ...] = ()  # known from the first round on, too
    code: Code = Code()
    role_sizes: dict[str, int] = Field(default_factory=dict)  # in seats
    events: Count = 0  # how many there have been
    time_lost: float = 0.0  # the sum of the events' own, which is all that the first release reads
    account: Account | None = None  # None in a record of the first release
    # When an agent found that all others had left. It is cleared once that time is accounted for.
    resumed_at: float | None = None
    # How the last run ended, for an agent that was out of touch then.
    previous: Verdict | None = None

    @property
    def restarts(self) -> int:
        return self.round - 1

    @property
    def warnings(self) -> list[str]:
        """What may have spoilt the training, though the job has gone on."""
        warnings = (
            self.started_over,
            self.other_arguments,
            self.resume_checks.warning,
            self.code.failed_update,
            self.state.stall,
            self.state.loss,
            self.state.missed_save,
        )
        return [warning for warning in warnings if warning]

    @property
    def present_stragglers(self) -> list[Straggler]:
        return [s for s in self.stragglers if s.round == self.round and s.goes_with is None]

    @property
    def stage(self) -> tuple[int, int]:
        """A value that only rises as the run goes on, by which two of its records are ordered."""
        return self.round, get_args(Phase).index(self.phase)

    @property
    def live_round(self) -> int:
        """The earliest round that has not been stopped, and so the one to be ready for."""
        return self.round + (self.phase == "restarting")

    @property
    def verdict(self) -> Verdict | None:
        if self.phase not in ("succeeded", "failed", "stopped"):
            return None
        return Verdict(run=self.run, succeeded=self.phase == "succeeded", reason=self.reason)

    def superseded_by(self, newer: "Job") -> "Job":
        """How this run ended, for an agent that finds that another has taken the id."""
        verdict = newer.previous
        if verdict is None or verdict.run != self.run:
            reason = "the job failed: this agent was out of touch, and a new run has taken its id."
            verdict = Verdict(run=self.run, succeeded=False, reason=reason)
        phase = "succeeded" if verdict.succeeded else "failed"
        return (
            self if self.verdict else self.replace(phase=phase, reason=verdict.reason, cause=None)
        )


class Seat(Record):
    """Keyed by its holder. A seat whose holder is gone stays so until it is given away."""

    number: Count
    agent: str
    node: str
    address: str
    handle: str = ""
    task: Task
    command: str = ""  # as in `JobSpec`, and its holder's own
    role_index: Count  # its place among the seats of its role
    sources: tuple[Endpoint, ...] = ()  # the agents that had its snapshots when it last moved
    since: Count = 0  # the first round of this holder
    peer_port: Port = 0  # as in `AgentRecord`

    def fault(self, kind: Cause) -> Fault:
        return Fault(kind=kind, agent=self.agent, node=self.node, seat=self.number)


class Partner(FrozenModel):
    agent: str
    address: str
    port: Port


class Partners(Record):
    """With whom one agent takes a test of the network."""

    test: Count
    partners: tuple[Partner, ...]


class Links(FrozenModel):
    """What one agent has found in a test of the network."""

    test: Count
    # By partner, and empty if all was well. A link that could not be tested is left out.
    problems: dict[str, str] = Field(default_factory=dict)
    is_only_witness: bool = False  # it lacked its workers' variables, so it may fail for that


class AgentRecord(Record):
    """An agent is there. The key goes with the agent's lease."""

    agent: str  # new for every process
    node: str
    address: str
    handle: str = ""  # what a provider knows it by, such as its pod
    task: Task
    command: str = ""  # as in `JobSpec`, and its own
    arguments: dict[str, str] = Field(default_factory=dict)  # a digest of each, by its name
    code: HeldCode | None = None  # None for the stock agent, which keeps none
    asks_for: Count | None = None  # a seat
    run: str = ""
    snapshot_port: Port = 0  # once its workers have had a `State`
    state: HeldState | None = None  # None until its workers have had a `State`
    is_saving: bool = False  # A planned stop is past its grace, as its save still makes progress.
    save_answer: SaveAnswer | None = None
    asked_to_leave: Count | None = None  # at this `Job.serial`. It stays for its snapshots' sake.
    tests_links: bool = False  # it takes part in tests of the network
    backend: Backend | None = None  # of its workers
    links: Links | None = None
    key_id: str = ""  # from `JobKey.id_in`
    arrival: Count = 0  # the store's revision when it joined
    first_round: Count = 0  # the first round whose end this agent can have seen
    # The agent has no worker left of any round before this one, and will start none. It holds
    # `store_port` open for this round's TCPStore.
    ready_for: Count = 0
    store_port: Port = 0
    last_round_lasted: float = 0.0  # how long it saw the round before `ready_for` run
    worked: float = 0.0  # for how many seconds of that its workers trained
    has_trained: bool = False  # they came, or may have, to a collective, a commit or a heartbeat
    reached: Count = 0  # the last step that its workers committed in that round
    trainer_step: Count = 0  # and the last that a framework's trainer was seen at
    work: Work | None = None  # in that round, if it had workers in it
    held: Seat | None = None  # while the job is restoring: the seat that it remembers
    held_in: Count = 0  # the value of `Job.restored` that `held` is the answer to
    warm: bool = False  # it can start its workers without importing anything
    checking: bool = False  # its health check is running
    unfit: str | None = None  # why its node must not be used; cleared once that is excluded
    checked: Count | None = None  # `Job.serial` when its last health check began
    # `Job.serial` when that check first failed. It is set if that is why the node is unfit.
    failing_since: Count | None = None
    keeps_failing: bool = False  # it has failed for long since the last order to check
    needs_check: bool = False  # its node is or was excluded, and it has not checked it since
    peer_port: Port = 0  # its `AgentPort`, where the other agents call it
    vouches: bool = False  # Peers may keep training because this agent said it lost etcd too.
    # The rest is set only with an embedded etcd.
    is_at_first_address: bool = False  # where the job's etcd was started
    can_run_etcd: bool = False
    runs_etcd: bool = False
    followed: Count = 0  # the last takeover that it was counted in

    @property
    def endpoint(self) -> Endpoint:
        """Where the other agents call this one."""
        return Endpoint(address=self.address, port=self.peer_port)


class NodeRecord(Record):
    """That a node has taken part in a run. It has no lease, so it outlives the node's agents."""

    run: str
    node: str
    agent: str  # one that is there, or the last that was
    first_round: Count = 0  # of that agent
    last_seen: float | None = None  # on the arbiter's wall clock; set once the node has gone
    why_gone: str = ""


class Pace(FrozenModel):
    """How busy a seat's ranks were in one window of time."""

    window: Count  # counted from the round's first collective
    samples: Annotated[int, Field(ge=1)]  # of each rank
    busy: dict[Count, float]  # by rank: the share of the samples in which it waited for no peer


class Report(Record):
    """What became of an agent's workers. It has no lease, so it outlives the agent."""

    run: str
    round: Count = 0
    finished: bool = False  # every worker exited 0 by itself
    work: Work | None = None  # once they have
    rank0_finished: bool = False
    fault: Fault | None = None
    idle: float = 0.0  # no worker has made progress for at least this many seconds
    has_joined: bool = False  # a worker has entered torch.distributed, or called heartbeat()
    rank_states: Annotated[tuple[RankState, ...], Field(alias="standings")] = ()
    pace: Pace | None = None
    failed_saves: Count = 0
    save_error: str = ""  # of the last of those
    resume: Resume | None = None  # from the agent of rank 0
    # The signal that told the agent to stop. It stays set in the reports on later rounds.
    leaving: Signal | None = None
    suspended: bool = False  # that was because the scheduler has suspended the whole job
    allocation_end: AllocationEnd | None = None  # or is ending it


class Election(Record):
    """Who the arbiter is. The key goes with a short lease."""

    agent: str
    term: str = ""  # random, so that it tells one term from another even across a loss of data
    beacon: Endpoint


class Membership(Record):
    """What agents must know of each other if they lose etcd.

    Every agent watches it, so its size does not depend on N. Agents are named by their peer ports.
    """

    run: str
    serial: Count = 0
    agents: Count
    host: Endpoint | None = None  # None if the agent that runs the etcd is no member
    host_seat: Seat | None = None
    successors: tuple[Endpoint, ...] = ()  # they count callers, and may take over in this order
    keys_differ: bool = False  # The agents do not all have the same job key.


class Takeover(Record):
    """An embedded etcd that an agent has started in place of a lost one."""

    number: Annotated[int, Field(ge=1)]
    host: Endpoint  # that agent's peer port
    etcd: Endpoint
    followers: Count  # the agents that were counted for it
    lost_seat: Seat | None = None  # of the last host
    unnoticed: float = 0.0  # for how many seconds that host had been silent
    first_host: Endpoint | None = None  # the peer port of the last host at the job's first address
    earlier: tuple[Endpoint, ...] = ()  # the etcds of the last few takeovers, which may still run


class Claim(Record):
    """Who asks for a seat. The key goes with that agent's lease."""

    agent: str
    node: str


class Informed(Record):
    """An agent has left with the run's verdict. The key says what had started that agent."""

    run: str


class Challenge(Record):
    """Asks an agent to show that it is alive, by deleting this key."""

    failed: bool = False  # it did not answer in time, and was evicted


class OomQuery(Record):
    """What the scheduler knows of the agents that a round has lost."""

    round: Count
    asked: tuple[str, ...]
    out_of_memory: dict[str, str] = Field(default_factory=dict)  # by agent, with the evidence


class WaitReason(Record):
    """What the arbiter is waiting for. Nobody watches it, so it may change often."""

    note: str = ""


class RoundProgress(Record):
    """How a round is getting on, as seat 0 sees it."""

    start: float  # the seconds that it took to start the workers
    first_collective: float | None = None  # the seconds from then until the first collective
    collectives: Count = 0
    step: Count = 0  # the last that the script has committed
    trainer_step: Count = 0  # the last that a framework's trainer has been seen at
    trainer_began_afresh: bool = False  # it has resumed from no checkpoint
    has_passed_trial: bool = False  # as an update
    state: StateProgress | None = None
    work: Work | None = None
    time: float = 0.0  # the agent's wall clock, which is only shown to people


class LastSeen(Record):
    """When the run last had an arbiter. If all agents are killed, nothing else tells when."""

    time: float


class Request(Record):
    """Asks the provider for another agent in place of one, on another node."""

    action: Literal["replace_node", "recreate_all"] = "replace_node"
    round: Count
    reason: str
    agent: str = ""  # this, `node` and `handle` are unset for recreate_all
    node: str = ""
    handle: str = ""
    evict: bool = False  # the provider is to end that agent
    avoids_node: Annotated[bool, Field(alias="shuns")] = False  # keep new agents off it
    done: bool = False


class ProviderProblem(Record):
    """The key exists while the provider fails."""

    problem: str


class Recent(Record):
    """The key lapses when the run has had no arbiter for too long to be resumed."""


class Exclusion(Record):
    """A node that is not used until it is revived. It outlives the run."""

    node: str
    reason: str  # an operator's may be empty
    order: Order | None = None
    ordered_by: str | None = None  # the scheduler or another job, if it was no operator
    aliases: tuple[str, ...] = ()  # the addresses and ids of the agents that were there
    is_hardware: bool = False
    is_shared: bool = False  # there is a `SharedExclusion` too

    @property
    def why(self) -> str:
        if self.order is None:
            return self.reason
        how = "marked it dead" if self.order == "mark-dead" else "drained it"
        who = self.ordered_by or "an operator"
        return f"{who} {how}" + (f" ({self.reason})" if self.reason else "")

    def explained(self, job_id: str) -> str:
        revive = shlex.join(["resilient", "revive", self.node, "--rdzv-id", job_id])
        return (
            f"node {self.node} is excluded from job {job_id}: {self.why}. "
            f"Once it is mended, run `{revive}` with the job's --rdzv-endpoint."
        )


class SharedExclusion(Record):
    """A node in which one job has found a hardware fault, for the other jobs on its etcd."""

    node: str
    reason: str
    job: str
    time: float  # the arbiter's wall clock; for people only


class Event(Record):
    """One entry of the run's history."""

    type: Literal[
        Phase,
        "started",
        "excluded",
        "revived",
        "stalled",
        "resumed",
        "restored",
        "saved",
        "save_failed",
        "snapshots_stalled",
        "state_lost",
        "resumed_inexactly",
        "started_over",
        "other_arguments",
        "code_changed",
        "updated",
        "update_failed",
        "straggler",
        "agents_back",
    ]
    round: Count
    message: str
    cause: Fault | None = None
    rule: str | None = None
    node: str | None = None
    aliases: tuple[str, ...] = ()  # of that node
    resume: Resume | None = None  # of the round that this event ends
    time_lost: float | None = None  # from the end of training until this round was ordered
    spans: tuple[Span, ...] = ()  # the time that was settled with this event
    phases: dict[str, float] = Field(default_factory=dict)  # the first release's form of that
    number: Count = 0
    time: float = 0.0  # the arbiter's wall clock; for people only


class Delivered(Record):
    """How many events have been passed on to the outside."""

    events: Count
