"""Pure: jobs on one etcd can share the exclusions that they make for hardware faults."""

from dataclasses import replace

from rendezvous.core.gang import MAX_EXCLUSIONS, Decision, Gang, exclude, readmit
from rendezvous.records.nodes import Exclusion


def publish(decision: Decision) -> Decision:
    """Share hardware exclusions in the same write, because this job may end with that write."""
    marked = (
        one.replace(is_shared=True) if one.is_hardware else one for one in decision.exclusions
    )
    return replace(decision, exclusions=tuple(marked))


def follow(gang: Gang) -> Decision | None:
    """Exclude this job's nodes that another job has found bad, and revive them with that job.

    An adopted exclusion counts as a drain, because nothing has failed here: workers may save.
    """
    restored = gang.job.data_loss.restored
    for node, exclusion in gang.excluded.items():
        is_adopted = exclusion.is_shared and exclusion.ordered_by
        # After etcd has lost data, a missing record does not mean that the node was revived.
        if is_adopted and exclusion.adopted_in == restored and node not in gang.shared:
            return readmit(gang, node, f"as the exclusion from {exclusion.ordered_by} was lifted")
    nodes = {member.node for member in gang.members.values()} - gang.excluded.keys()
    drain = Exclusion(node="", reason="", order="drain", is_shared=True, adopted_in=restored)
    new = [
        drain.replace(node=node, reason=one.reason, ordered_by=f"job {one.job}")
        for node, one in gang.shared.items()
        if node in nodes
    ]
    return exclude(gang, new[:MAX_EXCLUSIONS]) if new else None
