"""The records of single agents, and of their election."""

from typing import Annotated

from pydantic import Field

from rendezvous.records.account import Work
from rendezvous.records.bad_steps import BadStep, RollbackResult, TrialPassed
from rendezvous.records.base import (
    Count,
    Endpoint,
    FrozenModel,
    Group,
    GroupedRecord,
    Port,
    Record,
    Signal,
)
from rendezvous.records.code import HeldCode
from rendezvous.records.faults import AllocationEnd, Cause, Fault, RankState, StopReason, stop_for
from rendezvous.records.nodes import Backend, Links
from rendezvous.records.pauses import PastPause, Pause
from rendezvous.records.spec import Task
from rendezvous.records.state import HeldState, Resume, SaveAnswer, StateProgress


class Seat(Record):
    """Keyed by the agent that holds it. A lost agent's seat stays until it is given away."""

    number: Count
    agent: str
    node: str
    address: str
    handle: str = ""
    task: Task
    command: str = ""  # as in `AgentRecord`
    role_index: Count  # the seat's place among the seats of its role
    sources: tuple[Endpoint, ...] = ()  # the agents that had its snapshots when it last moved
    since: Count = 0  # the agent's first round in this seat
    peer_port: Port = 0  # as in `AgentRecord`
    failure_domain: str = ""  # as in `AgentRecord`

    def fault(self, kind: Cause) -> Fault:
        return Fault(kind=kind, agent=self.agent, node=self.node, seat=self.number)

    def stop_for(self, reason: StopReason) -> Fault:
        return stop_for(reason, agent=self.agent, node=self.node, seat=self.number)


class LastRound(Group):
    """What an agent saw of the round before `AgentRecord.ready_for`."""

    lasted: Annotated[float, Field(alias="last_round_lasted")] = 0.0  # in seconds
    worked: float = 0.0  # the seconds for which the workers trained
    has_trained: bool = False  # they came, or may have, to a collective, a commit or a heartbeat
    reached: Count = 0  # the last step that they committed
    trainer_step: Count = 0  # the last step that a framework's trainer was seen at
    work: Work | None = None  # None if the agent had no workers
    backend: Backend | None = None


class HealthStatus(Group):
    """The health checks of an agent's node. The counts are values of `Changes.serial`."""

    checking: bool = False
    checked: Count | None = None  # when the last check began
    unfit: str | None = None  # why the node must not be used; cleared once the node is excluded
    is_hardware: bool = False  # `unfit` is a fault that any job would meet
    failing_since: Count | None = None  # when the check first failed, if that is why it is unfit
    keeps_failing: bool = False  # the check has failed for long since the last order to check
    needs_check: bool = False  # the node is or was excluded, and has not been checked since


class SnapshotStatus(Group):
    """An agent's snapshots and saves. Unset until its workers have had a `State`."""

    snapshot_port: Port = 0
    state: HeldState | None = None
    is_saving: bool = False  # a planned stop is past its grace, as its save still makes progress
    save_answer: SaveAnswer | None = None
    asked_to_leave: Count | None = None  # at this serial; the agent stays to hand its snapshots on


class EtcdRole(Group):
    """An agent's part in an embedded etcd."""

    is_at_first_address: bool = False  # where the job's etcd was started
    can_run_etcd: bool = False
    runs_etcd: bool = False
    followed: Count = 0  # the last takeover that the agent was counted in


class AgentRecord(GroupedRecord):
    """A live agent. The key goes with the agent's lease."""

    agent: str  # new for every process
    node: str
    address: str
    peer_port: Port = 0  # the `AgentPort`, where the other agents call this one
    failure_domain: str = ""  # such as the node's rack. Without one, the node is its own domain.
    snapshot_address: str = ""  # of `--snapshot-interface`
    handle: str = ""  # what a provider knows the agent by, such as its pod
    task: Task
    command: str = ""  # as in `JobSpec`, but of this agent
    arguments: dict[str, str] = Field(default_factory=dict)  # a digest of each, by name
    key_id: str = ""  # from `JobKey.id_in`
    asks_for: Count | None = None  # a seat
    run: str = ""
    arrival: Count = 0  # the store's revision when the agent joined
    first_round: Count = 0  # the first round whose end this agent can have seen
    # The agent has no worker left of any round before this one, and will start none. It holds
    # `store_port` open for this round's TCPStore.
    ready_for: Count = 0
    store_port: Port = 0
    warm: bool = False  # workers can start without importing anything
    vouches: bool = False  # peers may keep training because this agent said it lost etcd too
    held: Seat | None = None  # the seat that the agent remembers, while the job is restoring
    held_in: Count = 0  # the value of `DataLoss.restored` that `held` answers
    tests_links: bool = False  # False for the stock agent
    links: Links | None = None
    code: HeldCode | None = None  # None for the stock agent, which keeps no code

    last_round: LastRound = LastRound()
    health: HealthStatus = HealthStatus()
    snapshots: SnapshotStatus = SnapshotStatus()
    etcd: EtcdRole = EtcdRole()

    @property
    def endpoint(self) -> Endpoint:
        """Where the other agents call this one."""
        return Endpoint(address=self.address, port=self.peer_port)

    @property
    def name(self) -> "AgentName":
        return AgentName(agent=self.agent, node=self.node, handle=self.handle)

    @property
    def snapshot_endpoint(self) -> Endpoint:
        """Where other nodes send copies, and fetch snapshots."""
        address = self.snapshot_address or self.address
        return Endpoint(address=address, port=self.snapshots.snapshot_port)


class Pace(FrozenModel):
    """How busy a seat's ranks were in one window of time."""

    window: Count  # counted from the round's first collective
    samples: Annotated[int, Field(ge=1)]  # of each rank
    busy: dict[Count, float]  # by rank: the share of the samples in which it waited for no peer


class Report(Record):
    """What became of an agent's workers. The key has no lease, so it outlives the agent."""

    run: str
    round: Count = 0
    finished: bool = False  # every worker exited 0 by itself
    work: Work | None = None  # set once the workers have finished
    rank0_finished: bool = False
    fault: Fault | None = None
    idle: float = 0.0  # no worker has made progress for at least this many seconds
    has_joined: bool = False  # a worker has entered torch.distributed, or called heartbeat()
    pause: Pause | None = None
    past_pause: PastPause | None = None  # the latest
    rank_states: Annotated[tuple[RankState, ...], Field(alias="standings")] = ()
    pace: Pace | None = None
    failed_saves: Count = 0
    save_error: str = ""  # of the last failed save
    bad_step: BadStep | None = None
    # The next three are from the agent of rank 0.
    resume: Resume | None = None
    trial_passed: TrialPassed | None = None
    rollback: RollbackResult | None = None
    # The next three stay set in the reports on later rounds.
    leaving: Signal | None = None  # the signal that told the agent to stop
    suspended: bool = False  # the signal came because the scheduler has suspended the whole job
    allocation_end: AllocationEnd | None = None


class RoundProgress(Record):
    """How a round is getting on, as seat 0 sees it."""

    start: float  # the seconds that it took to start the workers
    first_collective: float | None = None  # the seconds from then until the first collective
    collectives: Count = 0
    step: Count = 0  # the last step that the script has committed
    trainer_step: Count = 0  # the last step that a framework's trainer was seen at
    usual_step: float = 0.0  # in seconds; 0 until it is known
    trainer_began_afresh: bool = False  # the trainer has resumed from no checkpoint
    has_passed_trial: bool = False  # of an update of the code
    state: StateProgress | None = None
    work: Work | None = None
    time: float = 0.0  # the agent's wall clock; only shown to people


class Claim(Record):
    """The agent that asks for a seat. The key goes with that agent's lease."""

    agent: str
    node: str


class Challenge(Record):
    """Asks an agent to show that it is alive, by deleting this key."""

    failed: bool = False  # the agent did not answer in time, and was evicted


class OomQuery(Record):
    """Which of a round's lost agents the scheduler has killed for lack of memory."""

    round: Count
    asked: tuple[str, ...]
    out_of_memory: dict[str, str] = Field(default_factory=dict)  # the evidence, by agent


class Election(Record):
    """Names the arbiter, which is the elected leader. The key goes with a short lease."""

    agent: str
    term: str = ""  # random, so that terms differ even after etcd has lost its data
    beacon: Endpoint


class AgentName(FrozenModel):
    """What a provider needs in order to replace an agent. The fields are as in `AgentRecord`."""

    agent: str
    node: str = ""
    handle: str = ""


class Membership(Record):
    """What agents must know of each other if they lose etcd.

    Every agent watches this record, so its size does not depend on N. Agents are named by their
    peer ports.
    """

    run: str
    serial: Count = 0
    agents: Count
    host: Endpoint | None = None  # None if the agent that runs the etcd is no member
    host_name: AgentName | None = None
    host_seat: Seat | None = None
    successors: tuple[Endpoint, ...] = ()  # count callers, and may take over in this order
    keys_differ: bool = False  # the agents do not all have the same job key


class Takeover(Record):
    """An embedded etcd that an agent has started in place of a lost one."""

    number: Annotated[int, Field(ge=1)]
    host: Endpoint  # the agent's peer port
    etcd: Endpoint
    followers: Count  # the agents that were counted for the takeover
    lost_host: AgentName | None = None
    lost_seat: Seat | None = None  # of the last host
    unnoticed: float = 0.0  # for how many seconds the last host had been silent
    first_host: Endpoint | None = None  # the peer port of the last host at the job's first address
    earlier: tuple[Endpoint, ...] = ()  # the etcds of the last few takeovers, which may still run
