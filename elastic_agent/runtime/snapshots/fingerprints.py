"""A seat's shared memory for the fingerprints of the steps that follow its snapshots.

A fingerprint is made after its snapshot is sealed and sent, so it is stored separately. Each local
rank has a slot for each of its own buffers, and as many for the seat whose copies it keeps.
"""

import json
import os
import threading
import time
from collections.abc import Collection
from typing import Any

from elastic_agent.runtime.snapshots.buffers import OWN_PER_RANK

_SPACE = 32 << 10


class Fingerprints:
    def __init__(self, fd: int, ranks_in_a_seat: int) -> None:
        self._fd, self._ranks = fd, ranks_in_a_seat
        self._lock = threading.Lock()

    def keep(
        self,
        series: str,
        rank: int,
        version: str,
        value: Any,
        *,
        is_copy: bool,
        in_memory: Collection[str] = (),
    ) -> None:
        """Replace that snapshot's fingerprint, or else the oldest. Spare versions `in_memory`."""
        key = [series, rank, version]
        text = json.dumps({"key": key, "time": time.monotonic(), "value": value}).encode()

        def worth(place: int) -> tuple[bool, bool, float]:
            kept: dict[str, Any] = {"key": [None] * 3, "time": 0} | self._read(place)
            return kept["key"] != key, kept["key"][2] in in_memory, kept["time"]

        with self._lock:
            place = min(self._places(rank, is_copy), key=worth)
            if len(text) <= _SPACE:
                os.pwrite(self._fd, text.ljust(_SPACE), place)

    def find(self, series: str, rank: int, version: str) -> Any:
        """Return a snapshot's fingerprint, or None if this node lacks it."""
        with self._lock:
            kept = map(self._read, (*self._places(rank, False), *self._places(rank, True)))
            found = (one["value"] for one in kept if one.get("key") == [series, rank, version])
            return next(found, None)

    def _places(self, rank: int, is_copy: bool) -> range:
        first = (2 * (rank % self._ranks) + is_copy) * OWN_PER_RANK * _SPACE
        return range(first, first + OWN_PER_RANK * _SPACE, _SPACE)

    def _read(self, place: int) -> dict[str, Any]:
        try:
            return dict(json.loads(os.pread(self._fd, _SPACE, place)))
        except ValueError:  # The slot is blank, or its writer was killed.
            return {}
