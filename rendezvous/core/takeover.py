"""Pure: what agents may do when they cannot reach their embedded etcd.

Its host may be dead, or only cut off, and then it goes on with the agents on its side. So the
others start a second etcd only if that side is too small to fill the seats, and only if they are
more than half, so that no third side does the same.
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

# "dead": its port refuses calls. "none": it had left the job, and so is not among the agents.
HostState = Literal["answers", "silent", "dead", "none"]


class Call(FrozenModel):
    """From an agent that has lost the etcd to its host or a successor, or from the arbiter."""

    agent: str
    follows: Takeover | None = None  # None is the etcd at the job's first address
    membership: Membership | None = None
    silence: float = 0.0  # the seconds since that etcd last answered
    backs: Endpoint | None = None  # the one successor that may count it for a takeover
    run: str = ""
    ended: int = 0  # no worker of this round of `run`, or of an earlier round, may go on


class Answer(FrozenModel):
    follows: Takeover | None = None
    membership: Membership | None = None
    runs_etcd: bool = False
    is_candidate: bool = False  # it has lost that etcd too, and can run one
    callers: int = 0  # the agents that have lately called it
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
        """Nobody is left who could be on another side."""
        return (self.host, self.absent) in (("dead", 0), ("dead", 1), ("none", 0))

    @property
    def may_take_over(self) -> bool:
        """After `node_lost`. Of two agents, the one that is left needs no majority."""
        is_only_side = self.present > self.absent or self.absent == 1
        return self.host != "answers" and is_only_side and not self.rest_may_train

    @property
    def rest_may_train(self) -> bool:
        return self.host != "dead" and self.absent >= self.seats

    @property
    def must_stop_training(self) -> bool:
        """Both sides could train. The one with the etcd goes on."""
        has_two_gangs = self.present + self.absent >= 2 * self.seats
        return self.host != "answers" and has_two_gangs and self.rest_may_train

    @property
    def may_go_back(self) -> bool:
        """Whether an agent at the job's first address may start an etcd there again."""
        return self.present < self.seats or not self.rest_may_train


def agents_known_to(calls: Collection[Call], node_lost: float) -> int:
    """How many agents there were. The newest census lacks those that were cut off well before."""
    memberships = [(call.membership, call.silence) for call in calls if call.membership]
    newest, silence = max(memberships, key=lambda pair: pair[0].serial)
    return newest.agents + sum(
        membership.serial < newest.serial and seconds > silence + node_lost / 2
        for membership, seconds in memberships
    )


def precedence(takeover: Takeover | None) -> tuple[int, int, str, int]:
    """Of any two, all agents prefer the same. Each side of a long split may have made one."""
    if takeover is None:
        return 0, 0, "", 0
    return takeover.number, takeover.followers, takeover.host.address, takeover.host.port


def is_later(one: Takeover | None, other: Takeover | None) -> bool:
    return precedence(one) > precedence(other)


def membership_of(gang: Gang, *, is_embedded: bool) -> Membership:
    """Successors are spread over the seats, since neighbours share a rack and its fate.

    With an external etcd they only count their callers, which any agent can do.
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
        host_seat=gang.seats.get(host.agent) if host else None,
        successors=tuple(able[n * len(able) // count].endpoint for n in range(count)),
        keys_differ=job_keys.differ(members),
    )


def after_takeover(membership: Membership, takeover: Takeover) -> Membership:
    """What holds until the new etcd's arbiter has counted."""
    return Membership(
        run=membership.run,
        serial=membership.serial + 1,
        agents=takeover.followers,
        host=takeover.host,
        successors=tuple(peer for peer in membership.successors if peer != takeover.host),
    )
