"""What a job knows about its nodes."""

import shlex
from typing import Annotated, Literal

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel, Port, Record
from rendezvous.records.faults import Order

Backend = Literal["nccl", "gloo", "default"]  # "default": the script leaves it to torch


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


class NodeRecord(Record):
    """That a node has taken part in a run. It has no lease, so it outlives the node's agents."""

    run: str
    node: str
    agent: str  # one that is there, or the last that was
    first_round: Count = 0  # of that agent
    last_seen: float | None = None  # on the arbiter's wall clock; set once the node has gone
    why_gone: str = ""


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
