"""Pure: the exclusions that jobs on one etcd share. Those are the ones for hardware."""

from dataclasses import replace

from rendezvous.core.gang import MAX_EXCLUSIONS, Decision, Gang, exclude
from rendezvous.records.nodes import Exclusion


def publish(decision: Decision) -> Decision:
    """Have the same write tell the other jobs, as this one may end with it."""
    marked = (
        one.replace(is_shared=True) if one.is_hardware else one for one in decision.exclusions
    )
    return replace(decision, exclusions=tuple(marked))


def adopt(gang: Gang) -> Decision | None:
    """Exclude this job's nodes that another has found bad.

    It counts as a drain, because nothing has failed here: workers on such a node may save.
    """
    if not gang.shared:
        return None
    nodes = {member.node for member in gang.members.values()} - gang.excluded.keys()
    new = [
        Exclusion(
            node=node, reason=one.reason, order="drain", ordered_by=f"job {one.job}", is_shared=True
        )
        for node, one in gang.shared.items()
        if node in nodes
    ]
    return exclude(gang, new[:MAX_EXCLUSIONS]) if new else None
