"""Pure: failover of an embedded etcd without a split brain.

The etcd's host may be dead, or only cut off, in which case it goes on with the agents in its
partition. So the other agents start a second etcd only if the host's partition is too small to fill
the seats, and only if they have a quorum, so that no third partition does the same.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from rendezvous.core import job_keys
from rendezvous.core.gang import Gang
from rendezvous.records.agents import AgentRecord, Membership, Takeover
from rendezvous.records.base import Endpoint, FrozenModel

MAX_SUCCESSORS = 5
KEPT_ETCDS = 8

# "dead": the host's port refuses calls. "none": the host had already left the job.
HostState = Literal["answers", "silent", "dead", "none"]


class Call(FrozenModel):
    """Sent to the host or a successor by an agent without etcd, or to an agent by the arbiter."""

    agent: str
    follows: Takeover | None = None  # None is the etcd at the job's first address
    membership: Membership | None = None
    silence: float = 0.0  # the seconds since that etcd last answered
    backs: Endpoint | None = None  # the one successor that may count the caller for a takeover
    run: str = ""
    ended: int = 0  # no worker of this round of `run`, or of an earlier round, may go on


class Answer(FrozenModel):
    follows: Takeover | None = None
    membership: Membership | None = None
    runs_etcd: bool = False
    is_candidate: bool = False  # the answering agent has lost that etcd too, and can run one
    callers: int = 0  # how many agents have called it lately
    has_counted_caller: bool = False  # for the takeover that it has just made
    has_workers: bool = False
    ended: int = 0  # as in `Call`


@dataclass(frozen=True)
class Partition:
    """The agents that have found each other, and what they know of the rest."""

    seats: int
    present: int
    absent: int
    host: HostState

    @property
    def may_take_over_at_once(self) -> bool:
        """True if no agent is left that could form another partition."""
        return (self.host, self.absent) in (("dead", 0), ("dead", 1), ("none", 0))

    @property
    def may_take_over(self) -> bool:
        """Applies after `node_lost`. The survivor of only two agents needs no quorum."""
        is_only_partition = self.present > self.absent or self.absent == 1
        return self.host != "answers" and is_only_partition and not self.rest_may_train

    @property
    def rest_may_train(self) -> bool:
        return self.host != "dead" and self.absent >= self.seats

    @property
    def must_stop_training(self) -> bool:
        """True if both partitions could train. Only the one with the etcd goes on."""
        has_two_gangs = self.present + self.absent >= 2 * self.seats
        return self.host != "answers" and has_two_gangs and self.rest_may_train

    @property
    def may_go_back(self) -> bool:
        """Whether an agent at the job's first address may start an etcd there again."""
        return self.present < self.seats or not self.rest_may_train


def agents_known_to(calls: Collection[Call], node_lost: float) -> int:
    """Count the agents, with those cut off too early to be in the newest `Membership`."""
    memberships = [(call.membership, call.silence) for call in calls if call.membership]
    newest, silence = max(memberships, key=lambda pair: pair[0].serial)
    return newest.agents + sum(
        membership.serial < newest.serial and seconds > silence + node_lost / 2
        for membership, seconds in memberships
    )


def precedence(takeover: Takeover | None) -> tuple[int, int, str, int]:
    """Order takeovers alike on all agents. Each partition of a long split may have made one."""
    if takeover is None:
        return 0, 0, "", 0
    return takeover.number, takeover.followers, takeover.host.address, takeover.host.port


def is_later(one: Takeover | None, other: Takeover | None) -> bool:
    return precedence(one) > precedence(other)


def membership_of(gang: Gang, *, is_embedded: bool) -> Membership:
    """Spread the successors over the seats, because neighbours share a rack and fail together.

    With an external etcd, successors only count their callers, which any agent can do.
    """

    def place(member: AgentRecord) -> tuple[int, int, str]:
        seat = gang.seats.get(member.agent)
        return seat.number if seat else gang.job.spec.size, member.arrival, member.agent

    members = gang.members.values()
    host = next((member for member in members if member.etcd.runs_etcd), None)
    able = sorted(members, key=place)
    if is_embedded:
        able = [member for member in able if member.etcd.can_run_etcd and member is not host]
        able = [member for member in able if gang.is_usable(member)] or able
    count = min(len(able), MAX_SUCCESSORS)
    return Membership(
        run=gang.job.run,
        agents=len(members),
        host=host.endpoint if host else None,
        host_name=host.name if host else None,
        host_seat=gang.seats.get(host.agent) if host else None,
        successors=tuple(able[n * len(able) // count].endpoint for n in range(count)),
        keys_differ=job_keys.differ(members),
    )


def after_takeover(membership: Membership, takeover: Takeover, host: AgentRecord) -> Membership:
    """The membership that holds until the new etcd's arbiter has counted the agents."""
    return Membership(
        run=membership.run,
        serial=membership.serial + 1,
        agents=takeover.followers,
        host=takeover.host,
        host_name=host.name,
        successors=tuple(peer for peer in membership.successors if peer != takeover.host),
    )
