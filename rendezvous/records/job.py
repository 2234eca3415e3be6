"""The job's own record, and its events."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_validator

from rendezvous.records.account import Account, Span
from rendezvous.records.bad_steps import StepHistory, StepVerdict
from rendezvous.records.base import Count, Endpoint, FrozenModel, Group, GroupedRecord, Record
from rendezvous.records.code import Code
from rendezvous.records.faults import AllocationEnd, Fault, Stop
from rendezvous.records.nodes import HealthComparison, NetworkTest, NodeHistory, Straggler
from rendezvous.records.pauses import Rhythm
from rendezvous.records.spec import JobSpec, Task, TaskArguments
from rendezvous.records.state import JobState, Resume, ResumeChecks, SnapshotKey

Phase = Literal["waiting", "running", "restarting", "succeeded", "failed", "stopped"]


_NO_HISTORY = NodeHistory()


class RestartCounters(FrozenModel):
    """What the restart policy remembers from one round to the next."""

    budget_used: Count = 0
    in_a_row: Count = 0  # restarts since a round last lasted long, planned stops aside
    last_error: str = ""  # the fingerprint of the user-code error that ended the last round
    repeats: Count = 0  # the rounds in a row that `last_error` has ended
    longest_work: float = 0.0  # the most seconds that the workers of one round have trained for
    failed_at_once: Count = 0  # the rounds in a row that ended much sooner than `longest_work`
    outages: Count = 0  # the rounds in a row that ended in an error that an outage could cause
    early_restarts: Count = 0  # on clear evidence of a hang, since a round last lasted long
    faults: Count = 0  # all restarts of the run, planned stops aside

    def reset(self) -> "RestartCounters":
        """Keep only what describes the whole run."""
        return RestartCounters(longest_work=self.longest_work, faults=self.faults)


class Verdict(FrozenModel):
    run: str
    succeeded: bool
    reason: str


class Lineage(Group):
    """How this run relates to earlier runs with the same job id."""

    epoch: str = ""  # random, and new whenever a run begins in an empty store
    generation: Count = 0  # the runs before this one in its epoch
    previous: Verdict | None = None  # of the last run, for an agent that was out of touch then


class Changes(Group):
    """Tells agents, which watch only the job's record, when to read other keys."""

    serial: Count = 0  # how often the record has changed
    moved: tuple[str, ...] = ()  # the agents that got or lost a seat in the last change
    reseating: bool = False  # so many seats are moving that `moved` leaves some out
    exclusions: Count = 0  # how often the exclusions have changed
    events: Count = 0  # how many events there have been


class DataLoss(Group):
    """Recovery from an etcd that has lost its data. See `core.store_loss`."""

    restored: Count = 0  # how often the job's record was put back
    restoring: bool = False  # the seats have yet to be put back


class SeatLayout(Group):
    """What the seats run. Known once the first round has started."""

    tasks: tuple[Task, ...] = ()
    role_sizes: dict[str, int] = Field(default_factory=dict)  # in seats
    arguments: tuple[TaskArguments, ...] = ()
    other_arguments: str = ""  # the warning from the last time that a seat's arguments changed


class TrainingProgress(Group):
    """How far the training has come, as of the last round that has ended."""

    has_trained: bool = False  # in any round; see `LastRound.has_trained`
    reached: Count = 0  # the last step that the script is known to have committed
    trainer_step: Count = 0  # the last step of a framework's trainer, until the trainer starts over
    started_over: str = ""  # the warning from the last time that the trainer started over
    failed_saves: Count = 0  # of the script's checkpoints, in all rounds
    failed_saves_of_round: Count = 0  # those that are in the present round's reports


class BadNodeSearch(Group):
    """The search for a bad node that no error names. See `core.link_tests` and `core.health`."""

    unexplained: Count = 0  # the last round with no clear culprit, until a bad link is found
    next_swap: Count = 0  # the first seat to go to a spare after such a round
    network_test: NetworkTest | None = None
    health_comparison: HealthComparison | None = None


class Shutdown(Group):
    """Set when the whole job is to end after this round."""

    ordered_to_stop: str | None = None  # the reason, which an operator may leave empty
    allocation_end: AllocationEnd | None = None


class Job(GroupedRecord):
    """The state of the run. Every agent watches this record, so its size does not depend on N."""

    run: str
    spec: Annotated[JobSpec, Field(alias="terms")]
    phase: Phase = "waiting"
    round: Annotated[int, Field(ge=1)] = 1  # while waiting, the round that is to start
    reason: str = ""  # the last decision, as a sentence for the log
    master: Endpoint | None = None  # this round's TCPStore
    short_of_agents: bool = False  # the wait for an agent has been announced for this round
    is_stalled: Annotated[bool, Field(alias="quiet")] = False  # no rank makes progress
    resumed_at: float | None = None  # when an agent found all others gone, until that is accounted

    # How the last round ended, and what the policy decided.
    cause: Fault | None = None  # provisional while restarting
    stop: Stop = Stop()
    rule: str | None = None
    outcome: Annotated[str, Field(alias="ruling")] = ""  # the cause and the decision, in words
    counters: Annotated[RestartCounters, Field(alias="tally")] = RestartCounters()
    pause: float = 0.0  # seconds to wait before this round starts
    fresh_from: Count = 0  # agents from before this round are to be re-created

    # One field for each feature.
    lineage: Lineage = Lineage()
    changes: Changes = Changes()
    data_loss: DataLoss = DataLoss()
    layout: SeatLayout = SeatLayout()
    training: TrainingProgress = TrainingProgress()
    search: BadNodeSearch = BadNodeSearch()
    shutdown: Shutdown = Shutdown()
    nodes: dict[str, NodeHistory] = Field(default_factory=dict)  # the most recently blamed last
    code: Code = Code()
    state: JobState = JobState()
    resume_checks: ResumeChecks = ResumeChecks()
    bad_steps: StepHistory = StepHistory()
    rhythm: Rhythm = Rhythm()
    snapshot_key: SnapshotKey | None = None  # set only once an agent with another key has come
    account: Account | None = None  # None in a record of release 0.1.0

    @model_validator(mode="before")
    @classmethod
    def _migrate_nodes(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "suspects" not in data:
            return data
        try:
            return data | {"nodes": _node_histories(data)}
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"the lists of nodes are malformed: {error!r}") from None

    @property
    def restarts(self) -> int:
        return self.round - 1

    @property
    def warnings(self) -> list[str]:
        """What may have spoilt the training, though the job has gone on."""
        warnings = (
            self.training.started_over,
            self.layout.other_arguments,
            self.resume_checks.warning,
            self.bad_steps.skip_warning,
            self.bad_steps.replicas_differ,
            self.code.failed_update,
            self.state.stall,
            self.state.loss,
            self.state.missed_save,
        )
        return [warning for warning in warnings if warning]

    def history(self, node: str) -> NodeHistory:
        return self.nodes.get(node, _NO_HISTORY)

    def with_histories(self, histories: Mapping[str, NodeHistory]) -> "Job":
        """Replace all node histories. Empty ones are not stored."""
        return self.replace(nodes={n: h for n, h in histories.items() if h != _NO_HISTORY})

    @property
    def suspects(self) -> tuple[str, ...]:
        """The nodes that were blamed for a round, the most recently blamed last."""
        return tuple(node for node, history in self.nodes.items() if history.times_blamed)

    @property
    def stragglers(self) -> list[Straggler]:
        """The stragglers of all nodes, the most recent last."""
        everyone = (one for history in self.nodes.values() for one in history.stragglers)
        return sorted(everyone, key=lambda one: one.round)

    @property
    def present_stragglers(self) -> list[Straggler]:
        return [s for s in self.stragglers if s.round == self.round and s.goes_with is None]

    @property
    def stage(self) -> tuple[int, int]:
        """Orders two records of one run: the value only rises as the run goes on."""
        return self.round, get_args(Phase).index(self.phase)

    @property
    def live_round(self) -> int:
        """The round that agents must be ready for: the earliest that has not been stopped."""
        return self.round + (self.phase == "restarting")

    @property
    def verdict(self) -> Verdict | None:
        if self.phase not in ("succeeded", "failed", "stopped"):
            return None
        return Verdict(run=self.run, succeeded=self.phase == "succeeded", reason=self.reason)

    def superseded_by(self, newer: "Job") -> "Job":
        """How this run ended, for an agent that finds that another has taken the id."""
        verdict = newer.lineage.previous
        if verdict is None or verdict.run != self.run:
            reason = "the job failed: this agent was out of touch, and a new run has taken its id."
            verdict = Verdict(run=self.run, succeeded=False, reason=reason)
        phase = "succeeded" if verdict.succeeded else "failed"
        return (
            self if self.verdict else self.replace(phase=phase, reason=verdict.reason, cause=None)
        )


def _node_histories(job: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Merge the six lists of nodes that releases up to 0.7 stored in a job's record."""
    nodes: dict[str, dict[str, Any]] = defaultdict(dict)
    for node in job["suspects"]:
        nodes[node]["times_blamed"] = 1
    if node := job.get("blamed"):
        nodes[node]["crashed_last_round"] = True
    for node, failures in job.get("failing", {}).items():
        nodes[node] |= {"early_failures": failures["times"], "has_trained": failures["has_trained"]}
    for node in job.get("passed_over", ()):
        nodes[node]["is_passed_over"] = True
    if excluded_for := job.get("excluded_for"):
        nodes[excluded_for["node"]]["excluded_for"] = excluded_for
    for straggler in job.get("stragglers", ()):
        nodes[straggler["node"]].setdefault("stragglers", []).append(straggler)
    return nodes


class Informed(Record):
    """An agent has left with the run's verdict. The key names what started the agent."""

    run: str


class WaitReason(Record):
    """What the arbiter is waiting for. Nobody watches the key, so it may change often."""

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
        "bad_step",
        "rolled_back",
        "rollback_failed",
    ]
    round: Count
    message: str
    cause: Fault | None = None
    rule: str | None = None
    node: str | None = None
    aliases: tuple[str, ...] = ()  # of that node
    step: Count | None = None  # that went wrong, or that a rollback has restored
    rank: Count | None = None  # on which a bad step began
    verdict: StepVerdict | None = None  # None until the trials have shown a bad step's cause
    resume: Resume | None = None  # of the round that this event ends
    time_lost: float | None = None  # from the end of training until this round was ordered
    spans: tuple[Span, ...] = ()  # the time that was settled with this event
    phases: dict[str, float] = Field(default_factory=dict)  # `spans`, as release 0.1.0 stored them
    number: Count = 0
    time: float = 0.0  # the arbiter's wall clock; for people only


class Delivered(Record):
    """How many events have been passed on to the outside."""

    events: Count
