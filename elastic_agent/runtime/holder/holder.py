"""What a worker asks for its snapshots. Arguments and results are such as JSON has."""

import contextlib
from collections.abc import Callable
from concurrent import futures
from typing import Any

from elastic_agent.runtime.errors import PeerLostError
from elastic_agent.runtime.holder.saves import SaveOrder, Saves
from elastic_agent.runtime.snapshots.buffer import is_from_trial
from elastic_agent.runtime.snapshots.buffers import Buffers, free_of
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.snapshots.peers import Peer

# The seat's last node has just been given up, so it may well be broken.
_PREDECESSOR_WAIT = 2.0


class Holder:
    """Serves one rank's `State`. Only a call about fingerprints may overlap with another call."""

    def __init__(
        self,
        buffers: Buffers,
        memory: Memory,
        series: str,
        rank: int,
        *,
        on_failed_save: Callable[[str], None],
        secret: str = "",
        predecessor: tuple[str, int] | None = None,
        fingerprints: Fingerprints | None = None,
        on_resume: Callable[[dict[str, Any]], None] = lambda resume: None,
        on_claim: Callable[[str, str, int], None] = lambda prefix, owner, rank: None,
        undone_update: int = 0,
    ) -> None:
        self._buffers, self._memory, self._series, self._rank = buffers, memory, series, rank
        self._on_failed_save, self._secret, self._predecessor = on_failed_save, secret, predecessor
        self._fingerprints, self._on_resume = fingerprints, on_resume
        self._on_claim, self._undone_update = on_claim, undone_update
        self._neighbour: Peer | None = None
        # A second connection, so that a fingerprint does not wait behind a snapshot's copy.
        self._neighbour_for_fingerprints: Peer | None = None
        self._sources: dict[str, tuple[str, int]] = {}  # other nodes, by the versions they have
        self._timeout = 0.0
        self._saves: Saves | None = None

    def versions(self, neighbour: tuple[str, int] | None, timeout: float) -> list[str]:
        """Return the versions that this rank can have. Its copies are to go to `neighbour`."""
        self._timeout = timeout
        for buffer in self._buffers.all:
            if (label := buffer.label) and is_from_trial(label.version, self._undone_update):
                buffer.clear()
        if self._predecessor:
            with contextlib.suppress(PeerLostError):
                peer = self._connect(self._predecessor, _PREDECESSOR_WAIT)
                with contextlib.closing(peer):
                    self._sources |= dict.fromkeys(peer.versions(), self._predecessor)
        if neighbour:
            self._neighbour = self._connect(neighbour, timeout)
            self._sources |= dict.fromkeys(self._neighbour.versions(), neighbour)
        own = self._buffers.versions(self._series, self._rank, self._buffers.own)
        return [*own, *(v for v in self._sources if not is_from_trial(v, self._undone_update))]

    def fetch(self, version: str) -> None:
        """Get one of those versions into one of the rank's own buffers, unless it is there."""
        own = self._buffers.own
        if version not in self._buffers.versions(self._series, self._rank, own):
            with contextlib.closing(self._connect(self._sources[version], self._timeout)) as peer:
                # If this node had another seat before, its successor there may be fetching the same
                # version from here.
                peer.fetch(version, free_of(own, keeping=version), self._memory)
                if self._fingerprints and (found := peer.fingerprint(version)):
                    self._fingerprints.keep(self._series, self._rank, version, found, is_copy=False)

    def reserve(self, size: int) -> None:
        """Have both of the rank's own buffers be that large."""
        self._memory.grow(self._buffers.own, size, f"rank {self._rank}'s two snapshots")

    def send_copy(self, version: str, keeping: str | None) -> None:
        """Return when another node has it, beside the version `keeping`."""
        if self._neighbour:
            snapshot = self._buffers.read(self._series, self._rank, version)
            digests = self._buffers.offer(self._rank, version, snapshot)
            self._neighbour.send_copy(version, keeping, snapshot, digests)

    def fingerprint(self, version: str) -> Any:
        """Return the fingerprint of the step after a snapshot that has been fetched, or None."""
        return self._fingerprints and self._fingerprints.find(self._series, self._rank, version)

    def keep_fingerprint(self, version: str, fingerprint: Any) -> None:
        if self._fingerprints:
            self._fingerprints.keep(self._series, self._rank, version, fingerprint, is_copy=False)
        if self._neighbour:
            peer = self._neighbour_for_fingerprints
            peer = peer or self._connect(self._neighbour.address, self._timeout)
            self._neighbour_for_fingerprints = peer
            peer.send_fingerprint(version, fingerprint)

    def report_resume(self, resume: dict[str, Any]) -> None:
        """`resume` has the fields of the job's `Resume` record."""
        self._on_resume(resume)

    def keep_claim(self, prefix: str, owner: str) -> None:
        """Have the agent hold a `Claim` too, for the times when the job has no workers."""
        self._on_claim(prefix, owner, self._rank)

    def prepare_saves(self, fields: list[Any]) -> bool:
        """Call this before the other methods for saves. Return whether one follows an exit."""
        order = SaveOrder._make(fields)
        self._saves = Saves(
            order,
            self._buffers,
            self._memory,
            self._series,
            self._rank,
            self._on_failed_save,
        )
        return not order.only_in_a_stop

    def load_saver(self, wait: bool) -> None:
        """Import torch now, and not in the first save."""
        if self._saves:
            futures.wait([self._saves.load_saver()], None if wait else 0)

    def is_saving(self) -> bool:
        return self._saves is not None and self._saves.is_busy()

    def save(self, version: str) -> None:
        """Return once the last save has ended, and this one no longer needs the buffer."""
        assert self._saves
        self._saves.begin(version)

    def save_last(self, has_exited: bool, patience: float | None) -> str | None:
        """Save the newest version that every rank has. Return what went wrong, if anything did.

        The other ranks have `patience` seconds to call this too. A second call saves nothing more.
        """
        return self._saves.save_last(has_exited, patience) if self._saves else None

    def _connect(self, address: tuple[str, int], timeout: float) -> Peer:
        host, port = address
        return Peer((host, port), self._secret, self._series, self._rank, timeout)
