"""The job's own record, and its events."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from rendezvous.records.account import Account, Span
from rendezvous.records.base import Count, Endpoint, FrozenModel, Record
from rendezvous.records.code import Code
from rendezvous.records.faults import AllocationEnd, Fault, Stop
from rendezvous.records.nodes import Blame, Failures, HealthComparison, NetworkTest, Straggler
from rendezvous.records.spec import JobSpec, Task, TaskArguments
from rendezvous.records.state import JobState, Resume, ResumeChecks, SnapshotKey

Phase = Literal["waiting", "running", "restarting", "succeeded", "failed", "stopped"]


class RestartCounters(FrozenModel):
    """What the restart policy remembers from one round to the next."""

    budget_used: Count = 0
    in_a_row: Count = 0  # restarts since a round last lasted long, preemptions aside
    last_error: str = ""  # names the user-code error that ended the last round, if one did
    repeats: Count = 0  # the rounds in a row that it has ended
    longest_work: float = 0.0  # the most seconds that the workers of one round have trained for
    failed_at_once: Count = 0  # the rounds in a row that have ended much sooner than that
    outages: Count = 0  # the rounds in a row that have ended in an error that an outage could cause


class Verdict(FrozenModel):
    run: str
    succeeded: bool
    reason: str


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


class Informed(Record):
    """An agent has left with the run's verdict. The key says what had started that agent."""

    run: str


class WaitReason(Record):
    """What the arbiter is waiting for. Nobody watches it, so it may change often."""

    note: str = ""


class Recent(Record):
    """The key lapses when the run has had no arbiter for too long to be resumed."""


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
