"""Finds the snapshots that every rank can have, wherever their copies are."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.snapshots.buffer import round_of
from elastic_agent.runtime.state import placement
from elastic_agent.runtime.store_collectives import StoreCollectives


def versions_in_memory(attachment: Attachment, collectives: StoreCollectives) -> dict[str, bool]:
    """Return the snapshots' versions, the newest first, and whether each is complete.

    Every rank's part of a complete snapshot is in two places. All ranks must call this at once.
    """
    if not attachment.is_the_agents:
        return {}
    holders = []
    if placement.has_other_seats(attachment, collectives):
        _announce_copies(attachment, collectives)
        placement.pair_by_location(attachment, collectives)  # After this, all have announced.
        holders = list(_holders_of(attachment.rank, collectives))
    versions = attachment.snapshot_server.versions(holders, collectives.timeout.total_seconds())
    valid = [one for one in versions if round_of(one) >= attachment.step_rules["rolled_back_in"]]
    for version in set(versions).difference(valid):  # The last save would prefer its higher step.
        attachment.snapshot_server.discard(version)
    twice = [f"{one}/twice" for one in valid if versions[one] > 1]
    common = collectives.intersection("held", [*valid, *twice])
    return {one: f"{one}/twice" in common for one in sorted(valid, reverse=True) if one in common}


def _announce_copies(attachment: Attachment, collectives: StoreCollectives) -> None:
    """Add this rank's server to the list of holders of each other rank whose snapshots it has."""
    for rank, versions in attachment.snapshot_server.held_for_others():
        holder = [attachment.contact, versions]
        for index in count():
            if collectives.put_if_new(f"holder/{rank}/{index}", holder) == holder:
                break


def _holders_of(rank: int, collectives: StoreCollectives) -> Iterator[Any]:
    for index in count():
        if not (holder := collectives.put_if_new(f"holder/{rank}/{index}", [])):
            return
        yield holder
