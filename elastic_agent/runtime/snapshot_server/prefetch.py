"""Fetches a rank's newest snapshot while its script starts, on a node that is new to its seat.

This is a guess, as the ranks have not agreed on a version yet. So it writes only to an empty
buffer, and after any failure `restore` fetches the snapshot itself.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence

from elastic_agent.runtime.errors import NoRoomError, PeerLostError
from elastic_agent.runtime.snapshots.buffers import Buffers
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.snapshots.peers import Peer

_TIMEOUT = 10.0  # without progress
# A source replaces its server when it begins the round, which may cut the first attempt short.
_ATTEMPTS = 3


class Prefetch:
    def __init__(
        self,
        buffers: Buffers,
        memory: Memory,
        fingerprints: Fingerprints,
        rank: int,
        *,
        secret: str,
        may_be_restored: Callable[[str], bool],
    ) -> None:
        self._buffers, self._memory, self._fingerprints = buffers, memory, fingerprints
        self._rank, self._secret, self._may_be_restored = rank, secret, may_be_restored
        self.transferred = 0  # bytes
        self._changed = threading.Condition()
        self._is_over = False
        self._under_way: tuple[Peer, str, str] | None = None  # with the series and the version

    def run(self, sources: Sequence[tuple[str, int]]) -> None:
        """`sources` are in the order of their snapshots, the newest first."""
        for address in [*sources] * _ATTEMPTS:
            with contextlib.suppress(PeerLostError, NoRoomError):
                if self._is_over or self._fetch_from(address):
                    return

    def end(self, wanted: tuple[str, str] | None = None) -> None:
        """Return once nothing more will be written to the buffers.

        A transfer of the `wanted` series and version is awaited, and any other is cut short.
        """
        with self._changed:
            self._is_over = True
            if self._under_way and self._under_way[1:] != wanted:
                self._under_way[0].cut_off()
            self._changed.wait_for(lambda: self._under_way is None)

    def _fetch_from(self, address: tuple[str, int]) -> bool:
        """Return False if another source should be asked."""
        with contextlib.closing(self._connect(address, "")) as peer:
            held = [one for one in peer.held() if self._may_be_restored(one[1])]
        if not held:
            return False
        series, version = max(held, key=lambda one: one[1])
        buffers = self._buffers
        with contextlib.closing(self._connect(address, series)) as peer:
            with self._changed:
                # Another seat's new node may need what a buffer holds.
                empty = [buffer for buffer in buffers.own_in_use if buffer.label is None]
                is_here = version in buffers.versions(series, self._rank, buffers.own)
                if self._is_over or is_here or not empty:
                    return True
                self._under_way = peer, series, version
            try:
                peer.fetch(version, empty[0], self._memory)
                if found := peer.fingerprint(version):
                    self._fingerprints.keep(series, self._rank, version, found, is_copy=False)
            finally:
                with self._changed:
                    self._under_way = None
                    self._changed.notify_all()
        return True

    def _connect(self, address: tuple[str, int], series: str) -> Peer:
        return Peer(address, self._secret, series, self._rank, _TIMEOUT, self._count)

    def _count(self, size: int) -> None:
        self.transferred += size
