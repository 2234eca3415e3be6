"""Pure: fencing, which keeps a round that has lost etcd from training beside its replacement.

An agent without etcd cannot read the order to stop, and must not stop merely because etcd is down
for everyone. Two rules cover the two ways in which it can be cut off:

- If the arbiter can reach the agent, the arbiter orders the stop directly, and gives the seat away
  only when the workers are gone (`hold`).
- If not, the agent stops its workers before its lease can have ended, unless a peer poll shows that
  too few agents still have etcd to fill the seats (`rules_out_second_gang`, `stop_at`).
"""

from collections.abc import Mapping
from typing import Literal

from rendezvous.core.gang import Decision, Gang, Limits, Wait
from rendezvous.core.takeover import Partition
from rendezvous.core.timing import Timing
from rendezvous.records.agents import Membership
from rendezvous.records.job import Job
from rendezvous.util.text import abridged

# What the arbiter's calls have shown of a seated agent that is no longer registered.
# "calling" lasts until the first answer, or until FIRST_ANSWER_WAIT has passed.
Contact = Literal["calling", "has_workers", "stopped", "silent"]

# Shorter than the time that a vanished agent has to register again, so that calls to a dead node
# never delay a restart.
FIRST_ANSWER_WAIT = 0.5
CHECK_EVERY = 0.05


def last_started(job: Job) -> int:
    """The latest round that has had workers, or 0."""
    return job.round - (job.phase == "waiting")


def needs_peer_poll(job: Job, membership: Membership) -> bool:
    """Whether an agent without etcd polls its peers. With no spare, no second gang can form."""
    return job.phase == "running" and membership.agents > job.spec.size


def rules_out_second_gang(partition: Partition, dead: int) -> bool:
    """Whether too few agents to fill the seats may still have etcd.

    `dead` counts the absent agents whose processes are known to be gone.
    """
    return partition.absent - dead < partition.seats


def stop_at(timing: Timing, *, renewed: float, ruled_out: float, began: float) -> float:
    """When an agent without etcd must kill its workers. All times are on the agent's clock.

    `renewed` is the lease's last renewal, and `ruled_out` the last poll that ruled out a second
    gang. The present poll always gets time to count, even if it `began` late after a freeze.
    """
    return max(max(renewed, ruled_out) + timing.trains_alone_for, began + timing.caller_counts_for)


def ends_lost_workers(decision: Decision) -> bool:
    """Whether the workers of unregistered agents must be gone before this decision is written.

    Until then those workers harm nobody, and their checkpoints are progress that the job keeps.
    """
    gives_seat_away = any(move.former for move in decision.moves)
    return gives_seat_away or decision.job.phase in ("failed", "stopped")


def hold(
    gang: Gang, decision: Decision, contacts: Mapping[str, Contact], held_for: float, limits: Limits
) -> Wait | None:
    """Why a decision that `ends_lost_workers` has to wait, if it does. `contacts` is by agent."""
    timing = Timing(gang.job.spec.size, limits.node_lost)
    if held_for >= limits.stop + timing.vouches_for:
        return None
    stopping, silent = [], []
    for agent, contact in contacts.items():
        seat = gang.seats[agent]
        if contact == "has_workers" or (contact == "calling" and gang.has_vanished(seat)):
            stopping.append(seat.node)
        elif contact == "silent" and gang.has_vanished(seat):
            silent.append(seat.node)
    if stopping:
        return Wait(f"waiting for the workers on {abridged(stopping)} to stop", CHECK_EVERY)
    # A silent agent may be training on because it counted an agent that has since come back to
    # etcd. Every possible second gang includes such an agent, or the count would have been too low.
    if silent and decision.moves and any(member.vouches for member in gang.members.values()):
        why = f"waiting for the agents on {abridged(silent)} to notice that they are cut off"
        return Wait(why, timing.renew_every)
    return None
