"""A seat's shared memory for the fingerprints of the steps that follow its snapshots.

A fingerprint is made after its snapshot is sealed and sent, so it is stored separately. As with
snapshots, each local rank has two slots for its own, and two for copies from another seat.
"""

import json
import os
import threading
import time
from typing import Any

_SPACE = 32 << 10


class Fingerprints:
    def __init__(self, fd: int, ranks_in_a_seat: int) -> None:
        self._fd, self._ranks = fd, ranks_in_a_seat
        self._lock = threading.Lock()

    def keep(self, series: str, rank: int, version: str, value: Any, *, is_copy: bool) -> None:
        """Replace that snapshot's fingerprint, or else the older of the rank's two."""
        key = [series, rank, version]
        text = json.dumps({"key": key, "time": time.monotonic(), "value": value}).encode()
        with self._lock:
            kept = {place: self._read(place) for place in self._places(rank, is_copy)}
            place = min(kept, key=lambda p: (kept[p].get("key") != key, kept[p].get("time", 0)))
            if len(text) <= _SPACE:
                os.pwrite(self._fd, text.ljust(_SPACE), place)

    def find(self, series: str, rank: int, version: str) -> Any:
        """Return a snapshot's fingerprint, or None if this node lacks it."""
        with self._lock:
            kept = map(self._read, (*self._places(rank, False), *self._places(rank, True)))
            found = (one["value"] for one in kept if one.get("key") == [series, rank, version])
            return next(found, None)

    def _places(self, rank: int, is_copy: bool) -> tuple[int, int]:
        first = (4 * (rank % self._ranks) + 2 * is_copy) * _SPACE
        return first, first + _SPACE

    def _read(self, place: int) -> dict[str, Any]:
        try:
            return dict(json.loads(os.pread(self._fd, _SPACE, place)))
        except ValueError:  # The slot is blank, or its writer was killed.
            return {}
