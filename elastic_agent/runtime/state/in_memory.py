"""Finds the snapshots that every rank can have, and where each rank's copies go."""

import os
from collections import Counter
from collections.abc import Sequence

from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.snapshots.buffer import round_of
from elastic_agent.runtime.store_collectives import StoreCollectives


def versions_in_memory(attachment: Attachment, collectives: StoreCollectives) -> list[str]:
    """Return the snapshots' versions, the newest first. All ranks must call this at once."""
    if not attachment.is_the_agents:
        return []
    per_seat, neighbour = int(os.environ["LOCAL_WORLD_SIZE"]), None
    if per_seat < collectives.size == int(os.environ["WORLD_SIZE"]):
        # A rank's copy is kept by the snapshot server of the same local rank in another seat.
        collectives.put(f"server/{attachment.rank}", attachment.contact)
        seat, local_rank = divmod(attachment.rank, per_seat)
        other_seat = _seat_for_copies(attachment, collectives, seat, collectives.size // per_seat)
        neighbour = collectives.get(f"server/{other_seat * per_seat + local_rank}")
    versions = attachment.snapshot_server.versions(neighbour, collectives.timeout.total_seconds())
    valid = [one for one in versions if round_of(one) >= attachment.step_rules["rolled_back_in"]]
    return sorted(collectives.intersection("held", valid), reverse=True)


def seats_for_copies(nodes: Sequence[str]) -> list[int]:
    """Given each seat's node, return for each seat the one that keeps its copies.

    Every seat keeps the copies of exactly one other seat. The two are on different nodes, unless a
    single node has more than half of the seats.
    """
    by_node = sorted(range(len(nodes)), key=lambda seat: (nodes[seat], seat))
    distance = min(max(Counter(nodes).values()), len(nodes) // 2)
    keepers = dict(zip(by_node, by_node[distance:] + by_node[:distance], strict=True))
    return [keepers[seat] for seat in range(len(nodes))]


def _seat_for_copies(
    attachment: Attachment, collectives: StoreCollectives, seat: int, seats: int
) -> int:
    if not attachment.shared_node:
        return (seat + 1) % seats
    collectives.put(f"node/{seat}", attachment.shared_node)
    if attachment.rank == 0:
        nodes = [collectives.get(f"node/{number}") for number in range(seats)]
        for number, keeper in enumerate(seats_for_copies(nodes)):
            collectives.put(f"copies/{number}", keeper)
    return int(collectives.get(f"copies/{seat}"))
