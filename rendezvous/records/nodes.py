"""What a job knows about its nodes."""

import shlex
from typing import Annotated, Literal

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel, Port, Record
from rendezvous.records.faults import Order

Backend = Literal["nccl", "gloo", "default"]  # "default": the script leaves the choice to torch


class ExcludedFor(FrozenModel):
    """The error that a node was excluded for. If it follows the seat, the node is revived."""

    seat: Count
    fingerprint: Annotated[str, Field(alias="wording")]


class Straggler(FrozenModel):
    """A rank that the others were seen to wait for."""

    node: str
    seat: Count
    rank: Count
    round: Count  # the last round in which the rank was slow
    goes_with: Literal["node", "seat"] | None = None  # known once the seat has moved


class NodeHistory(FrozenModel):
    """What a run remembers against one node. `core.ranking` turns this into a preference."""

    times_blamed: Count = 0
    crashed_last_round: bool = False  # or hung, with no sign that the script was at fault
    # Rounds in a row that the node has ended early, beginning with its first round in a seat.
    early_failures: Count = 0
    has_trained: bool = False  # in any of those rounds
    is_passed_over: bool = False  # in the last restart, the node could only get an empty seat
    excluded_for: ExcludedFor | None = None  # kept until a round has lasted
    stragglers: tuple[Straggler, ...] = ()
    struck_at: float | None = None  # the node's last strike for a bad step, on the account's clock
    has_struck_out: bool = False


class NodeRecord(Record):
    """A node's presence in a run, or one departure. The key has no lease, so it outlives agents."""

    run: str
    node: str
    agent: str  # an agent that is on the node, or the last that was
    first_round: Count = 0  # of that agent
    last_seen: float | None = None  # on the arbiter's wall clock; set only in a departure
    why_gone: str = ""


class Exclusion(Record):
    """A node that is not used until it is revived. The key outlives the run."""

    node: str
    reason: str  # may be empty for an operator's order
    order: Order | None = None
    ordered_by: str | None = None  # the scheduler or another job; None for an operator
    aliases: tuple[str, ...] = ()  # the addresses and ids of the agents that were on the node
    is_hardware: bool = False  # the node would fail in any job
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
            f"node {self.node} is excluded from job {job_id}: {self.why}. Once it is repaired, "
            f"run `{revive}` with the job's --rdzv-endpoint."
        )


class SharedExclusion(Record):
    """Tells the other jobs on an etcd that one job has found a hardware fault on a node."""

    node: str
    reason: str
    job: str
    time: float  # the arbiter's wall clock; only shown to people


class HealthComparison(FrozenModel):
    """Orders health checks, to learn whether a failed check fails everywhere.

    The numbers are values of `Changes.serial`.
    """

    asked: Count  # every agent without workers is to begin a check after this change
    passed_elsewhere: Count = 0  # agents whose check fails are to begin another after this change
    is_patient: bool = False  # a node is excluded only if its check keeps failing
    is_everywhere: bool = False


class NetworkTest(FrozenModel):
    """Orders the agents to test their links, while a round is being stopped."""

    number: Count
    began: float  # in seconds since the stop was ordered
    backend: Backend | None = None  # of a test collective; None tests the agents' own TCP
    is_over: bool = False
    bad_nodes: dict[str, str] = Field(default_factory=dict)  # what is wrong, by node


class Partner(FrozenModel):
    agent: str
    address: str
    port: Port


class Partners(Record):
    """The agents to which one agent is to test its links."""

    test: Count
    partners: tuple[Partner, ...]


class Links(FrozenModel):
    """What one agent has found in a link test."""

    test: Count
    # By partner; "" if the link works. A link that could not be tested is left out.
    problems: dict[str, str] = Field(default_factory=dict)
    is_only_witness: bool = False  # the agent lacked its workers' variables, and may fail for that


class Request(Record):
    """Asks the provider to replace an agent with one on another node."""

    action: Literal["replace_node", "recreate_all"] = "replace_node"
    round: Count
    reason: str
    agent: str = ""  # `agent`, `node` and `handle` are unset for recreate_all
    node: str = ""  # also unset, like `handle`, if etcd has lost all trace of the agent
    handle: str = ""
    evict: bool = False  # the provider is to end the agent
    avoids_node: Annotated[bool, Field(alias="shuns")] = False  # for new agents, for now
    done: bool = False


class ProviderProblem(Record):
    """The key exists while the provider fails."""

    problem: str
