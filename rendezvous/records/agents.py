"""The records of single agents, and of their election."""

from typing import Annotated

from pydantic import Field

from rendezvous.records.account import Work
from rendezvous.records.base import Count, Endpoint, FrozenModel, Port, Record, Signal
from rendezvous.records.code import HeldCode
from rendezvous.records.faults import AllocationEnd, Cause, Fault, RankState
from rendezvous.records.nodes import Backend, Links
from rendezvous.records.spec import Task
from rendezvous.records.state import HeldState, Resume, SaveAnswer, StateProgress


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


class Challenge(Record):
    """Asks an agent to show that it is alive, by deleting this key."""

    failed: bool = False  # it did not answer in time, and was evicted


class OomQuery(Record):
    """What the scheduler knows of the agents that a round has lost."""

    round: Count
    asked: tuple[str, ...]
    out_of_memory: dict[str, str] = Field(default_factory=dict)  # by agent, with the evidence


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
