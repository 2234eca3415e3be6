"""Lets the ranks agree on where their copies go. `pairing` has the rules.

A rank's copies are kept by the snapshot server of the same local rank in another seat. Rank 0 makes
one pass over the seats, and the cost for every other rank is constant.

The keeper may change whenever no transfer is under way. The former keeper spares the last complete
snapshot's copy until the next snapshot is complete, and `in_memory` finds a copy wherever it is.
"""

import contextlib
import os
from collections.abc import Sequence

from elastic_agent.runtime.errors import Cancelled
from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.state.pairing import Site, left_in_their_domain, seats_for_copies
from elastic_agent.runtime.store_collectives import StoreCollectives


def has_other_seats(attachment: Attachment, collectives: StoreCollectives) -> bool:
    """Whether the `State` spans a job of several seats, and so has copies."""
    return attachment.is_the_agents and (
        _ranks_per_seat() < collectives.size == int(os.environ["WORLD_SIZE"])
    )


def pair_by_location(attachment: Attachment, collectives: StoreCollectives) -> None:
    """Choose the keepers before there is any snapshot. This waits for all ranks."""
    collectives.put(f"server/{attachment.rank}", attachment.contact)
    is_grouped = bool(attachment.failure_domain or attachment.shared_node)
    if collectives.maximum("grouped", [int(is_grouped)]) == [1]:
        keeper = _agree_on_keeper(attachment, collectives, "by location", ())
    else:  # `seats_for_copies` would say the same, and the restart need not wait for rank 0.
        keeper = (attachment.rank + _ranks_per_seat()) % collectives.size
    _send_copies_to(keeper, attachment, collectives, None)


def pair_by_content(attachment: Attachment, collectives: StoreCollectives, version: str) -> None:
    """Choose the keepers again, and prefer seats whose snapshot `version` has the same tensors.

    All ranks must call this at once, at most once for each version, and while no transfer is under
    way. If the collectives are cancelled, every rank stays with its keeper.
    """
    if not has_other_seats(attachment, collectives) or collectives.size == 2 * _ranks_per_seat():
        return
    is_first_in_seat = attachment.rank % _ranks_per_seat() == 0
    signature = attachment.snapshot_server.signature(version) if is_first_in_seat else []
    with contextlib.suppress(Cancelled):
        keeper = _agree_on_keeper(attachment, collectives, f"by content/{version}", signature)
        _send_copies_to(keeper, attachment, collectives, version)


def _agree_on_keeper(
    attachment: Attachment, collectives: StoreCollectives, topic: str, signature: Sequence[str]
) -> int:
    """Return the rank that is to keep this rank's copies.

    Only the barriers wait, so a cancellation has the same outcome on every rank.
    """
    per_seat = _ranks_per_seat()
    seat, local_rank = divmod(attachment.rank, per_seat)
    if local_rank == 0:
        site = Site(attachment.shared_node or str(seat), attachment.failure_domain, signature)
        collectives.put(f"{topic}/site/{seat}", site)
    collectives.barrier(f"{topic}/sites")
    if attachment.rank == 0:
        seats = range(collectives.size // per_seat)
        sites = [Site(*collectives.get(f"{topic}/site/{number}")) for number in seats]
        keepers = seats_for_copies(sites)
        for number, keeper in enumerate(keepers):
            collectives.put(f"{topic}/keeper/{number}", keeper)
        if exposed := left_in_their_domain(sites, keepers):
            site = sites[exposed[0]]
            attachment.snapshot_server.report("exposed", len(exposed), site.domain or site.node)
    collectives.barrier(f"{topic}/keepers")
    return int(collectives.get(f"{topic}/keeper/{seat}")) * per_seat + local_rank


def _send_copies_to(
    rank: int, attachment: Attachment, collectives: StoreCollectives, version: str | None
) -> None:
    contact, timeout = collectives.get(f"server/{rank}"), collectives.timeout.total_seconds()
    attachment.snapshot_server.set_neighbour(contact, timeout, version)


def _ranks_per_seat() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"])
