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
    for node, exclusion in gang.excluded.items():
        if exclusion.is_shared and exclusion.ordered_by and node not in gang.shared:
            return readmit(gang, node, f"as the exclusion from {exclusion.ordered_by} was lifted")
    nodes = {member.node for member in gang.members.values()} - gang.excluded.keys()
    new = [
        Exclusion(
            node=node, reason=one.reason, order="drain", ordered_by=f"job {one.job}", is_shared=True
        )
        for node, one in gang.shared.items()
        if node in nodes
    ]
    return exclude(gang, new[:MAX_EXCLUSIONS]) if new else None


def after_data_loss(exclusion: Exclusion) -> Exclusion:
    """Make an adopted exclusion the job's own, or `follow` would take the loss for a revival."""
    return exclusion.replace(is_shared=False) if exclusion.ordered_by else exclusion
