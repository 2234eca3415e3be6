"""Pure: what follows when the agents of a job have different job keys.

Only an external etcd admits such agents. A plain script needs no common key, and runs. Snapshots
pass only between agents with the same key, so a job that takes snapshots cannot use the others.
"""

from collections.abc import Iterable

from rendezvous.core.gang import Decision, Gang, announce
from rendezvous.records.agents import AgentRecord
from rendezvous.records.job import Job
from rendezvous.records.state import SnapshotKey
from rendezvous.util.text import abridged


def differ(members: Iterable[AgentRecord]) -> bool:
    return len({member.key_id for member in members}) > 1


def lacks_key(job: Job, agent: AgentRecord) -> bool:
    return job.snapshot_key is not None and job.snapshot_key.key_id != agent.key_id


def enforce(gang: Gang) -> Decision | None:
    """Record the snapshots' key, so that spares without it leave. Fail if a seat lacks it."""
    job, members = gang.job, gang.members.values()
    owner = next((m for m in members if m.snapshots.snapshot_port and m.agent in gang.seats), None)
    if owner is None or not differ(members):
        return None
    if job.snapshot_key is None:
        named = SnapshotKey(key_id=owner.key_id, node=owner.node, address=owner.address)
        return Decision(job.replace(snapshot_key=named))
    nodes = sorted({m.node for m in members if m.agent in gang.seats and lacks_key(job, m)})
    if not nodes:
        return None
    reason = (
        f"the job failed: its snapshots need the same key on every node, and the key on "
        f"{abridged(nodes)} differs from that on {job.snapshot_key.node}. The agents with the "
        "other key print how to copy the right one."
    )
    return announce(job.replace(phase="failed", reason=reason))
