"""Finds the newest snapshot that every rank can have, and where each rank's copies go."""

import os

from elastic_agent.runtime.agreement import Agreement
from elastic_agent.runtime.holder.client import Attachment


def newest_in_memory(attachment: Attachment, agreement: Agreement) -> str | None:
    """Return the snapshot's version. Every rank must call this at the same time."""
    if not attachment.is_the_agents:
        return None
    per_seat, neighbour = int(os.environ["LOCAL_WORLD_SIZE"]), None
    if per_seat < agreement.size == int(os.environ["WORLD_SIZE"]):
        # A rank's copy is with the same local rank of the next seat.
        agreement.put(f"holder/{attachment.rank}", attachment.contact)
        neighbour = agreement.get(f"holder/{(attachment.rank + per_seat) % agreement.size}")
    versions = attachment.holder.versions(neighbour, agreement.timeout.total_seconds())
    return max(agreement.intersection("held", versions), default=None)
