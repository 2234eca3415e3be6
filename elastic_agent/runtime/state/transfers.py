"""Lets all ranks wait for each other's transfers, for as long as those make progress.

The ranks meet in the store once a second until every transfer has ended. So no single wait comes
near the store's timeout, and every rank learns whether bytes are still moving somewhere.
"""

import itertools
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.errors import HolderLostError
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.store_collectives import StoreCollectives

MEET_EVERY = 1.0
FIRST_NOTICE_AFTER = 5.0  # Each further notice comes after twice as long.
# The snapshot server's own wait for a peer ends first, and has the better message.
STALL_MARGIN = 60.0


def wait_for_transfers(
    collectives: StoreCollectives,
    topic: str,
    transfer: futures.Future[Any],
    transferred: Callable[[], int],
    *,
    doing: str = "",
    holds_up_training: bool = True,
) -> None:
    """Wait until every rank's `transfer` is done, or raise this rank's error. All ranks call this.

    If every transfer ends within a second, this costs one `StoreCollectives.maximum`.

    Args:
        transferred: Returns a count that rises while this rank's transfer makes progress.
        doing: What a late rank does, as in "fetching step 5". With this, rank 0 reports long waits.
        holds_up_training: If true, moving data counts as progress for hang detection.
    """
    began = moved_at = time.monotonic()
    count, notice_after, meetings = 0, FIRST_NOTICE_AFTER, itertools.count()
    while True:
        is_late, has_moved = not futures.wait([transfer], MEET_EVERY).done, False
        if is_late:
            count, before = transferred(), count
            if has_moved := count != before:
                moved_at = time.monotonic()
            _raise_if_stalled(time.monotonic() - moved_at, collectives)
        else:
            transfer.result()
        own = [collectives.rank if is_late else -1, int(has_moved)]
        late_rank, any_has_moved = collectives.maximum(f"{topic}/{next(meetings)}", own)
        if late_rank < 0:
            return
        worker_handle().transfer_beats += any_has_moved and holds_up_training
        if doing and collectives.rank == 0 and (waited := time.monotonic() - began) > notice_after:
            notice_after *= 2
            state = "It is making progress" if any_has_moved else "It is making no progress"
            notice(
                f"waiting for rank {late_rank}, which has been {doing} for {waited:.0f} s. {state}."
            )


def _raise_if_stalled(seconds: float, collectives: StoreCollectives) -> None:
    if seconds > 2 * collectives.timeout.total_seconds() + STALL_MARGIN:
        raise HolderLostError(
            f"the agent's snapshot server has moved none of rank {collectives.rank}'s snapshot "
            f"for {seconds:.0f} s"
        )
