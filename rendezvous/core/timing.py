"""Pure: the times that stretch with the size of the gang, so that etcd can keep up with it."""

from dataclasses import dataclass

from rendezvous.store import CALL_TIMEOUT

# A frozen agent's keepers kill its workers at most this long after `node_lost` has passed. Its
# lease allows for that, so the workers are gone before the agent counts as lost.
FENCE_MARGIN = 0.5
# etcd grants leases in whole seconds, and keepers would take any short pause for a frozen agent.
LEAST_NODE_LOST = 1.0
ETCD_REVOKES_EVERY = 0.5  # the leases that have run out
RENEW_EVERY = 1.5
RENEWALS_PER_SECOND = 256
RENEWALS_PER_REREAD = 20
# In a restart every agent writes at once. A slow etcd gets one second for this many writes.
WRITES_PER_SECOND = 256
LONGEST_CALL_TIMEOUT = 10.0
PEER_CALLS_PER_SECOND = 500


def report_every(age: float) -> float:
    """The seconds between progress reports on something that has gone on for `age` seconds.

    If the writer is killed, the time after its last report is unknown. The interval grows with age,
    to keep that share small and the writes of a long run few.
    """
    return min(max(1.0, age / 20), 15.0)


@dataclass(frozen=True)
class Timing:
    size: int
    node_lost: float

    @property
    def renew_every(self) -> float:
        """A lease is renewed at least four times within `node_lost`."""
        return min(max(RENEW_EVERY, self.size / RENEWALS_PER_SECOND), self.node_lost / 4)

    @property
    def beyond_node_lost(self) -> float:
        """How much longer than `node_lost` it takes on average to notice a silent agent.

        The lease allows for a whole pause between renewals, of which half has passed on average.
        """
        return self.renew_every / 2 + FENCE_MARGIN + ETCD_REVOKES_EVERY / 2

    @property
    def reread_every(self) -> float:
        """How often a member reads its keys unprompted, in case its watch has silently stalled."""
        return RENEWALS_PER_REREAD * self.renew_every

    @property
    def count_every(self) -> float:
        """The least time between two versions of the `Membership`, as all agents read each."""
        return max(0.02, self.size / WRITES_PER_SECOND)

    @property
    def call_peers_every(self) -> float:
        """How often an agent that has lost etcd calls each successor."""
        return max(0.2, self.size / PEER_CALLS_PER_SECOND)

    @property
    def peer_timeout(self) -> float:
        return min(max(0.25, self.node_lost / 8), 2.0)

    @property
    def caller_counts_for(self) -> float:
        """How long a peer poll counts an agent after its last call. One call may be missed."""
        return 2 * (self.peer_timeout + self.call_peers_every)

    @property
    def trains_alone_for(self) -> float:
        """How long workers may run after their agent last knew that no other gang can start.

        The arbiter gives a seat away no sooner than `FENCE_MARGIN` after that. Only in a gang of
        thousands does a peer poll need longer.
        """
        return max(self.node_lost + self.renew_every, self.caller_counts_for)

    @property
    def vouches_for(self) -> float:
        """How long after an agent's last call others may train on because they have counted it."""
        return self.caller_counts_for + self.trains_alone_for + FENCE_MARGIN

    @property
    def call_timeout(self) -> float:
        """How long a call to etcd may take, and how long a silent arbiter stays elected.

        When either runs out, every agent reads again, and an etcd that was only busy never catches
        up. So this grows with the gang, but leaves time to renew a lease through another etcd
        member before `node_lost` has passed.
        """
        wanted = min(self.size / WRITES_PER_SECOND, LONGEST_CALL_TIMEOUT, self.node_lost / 3)
        return max(CALL_TIMEOUT, wanted)
