"""The calls that a worker makes about its snapshots. Arguments and results must be JSON."""

import contextlib
import heapq
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any

from elastic_agent.runtime.errors import NoRoomError, PeerLostError
from elastic_agent.runtime.snapshot_server.activity import Activity
from elastic_agent.runtime.snapshot_server.prefetch import Prefetch
from elastic_agent.runtime.snapshot_server.saves import SaveOrder, Saves
from elastic_agent.runtime.snapshots.buffer import is_from_trial, step_of
from elastic_agent.runtime.snapshots.buffers import Buffers, free_of
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.snapshots.giving_way import giving_way
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.snapshots.peers import Peer
from elastic_agent.runtime.threads import in_thread

# The seat's previous node may well be broken, so it gets little time to answer.
_FORMER_SERVER_WAIT = 2.0
_TENSORS_IN_A_SIGNATURE = 8

Address = tuple[str, int]


class SnapshotService:
    """Serves one rank's `State`.

    `send_copy`, `transferred`, `report` and the calls about fingerprints may overlap with other
    calls.
    """

    def __init__(
        self,
        buffers: Buffers,
        memory: Memory,
        series: str,
        rank: int,
        *,
        report: Callable[..., None],
        activity: Activity | None = None,
        secret: str = "",
        former_servers: Sequence[Address] = (),
        fingerprints: Fingerprints | None = None,
        undone_update: int = 0,
        prefetch: Prefetch | None = None,
    ) -> None:
        """`report` sends the agent one of the messages that `server` lists."""
        self._buffers, self._memory, self._series, self._rank = buffers, memory, series, rank
        self._report, self._activity, self._secret = report, activity or Activity(), secret
        self._former_servers, self._fingerprints = former_servers, fingerprints
        self._undone_update, self._prefetch = undone_update, prefetch
        self._neighbour: Peer | None = None
        # A second connection, so that a fingerprint does not wait behind a snapshot's copy.
        self._neighbour_for_fingerprints: Peer | None = None
        self._fingerprints_lock = threading.Lock()  # for that connection
        self._sources: dict[str, list[Address]] = {}  # other nodes, by the versions they have
        self._timeout = 0.0
        self._transferred = 0
        self._digests: dict[str, dict[str, str]] = {}  # of the last version that was asked about
        self.saves: Saves | None = None

    def held_for_others(self) -> list[tuple[int, list[str]]]:
        """Return the other ranks whose snapshots are in this rank's buffers, with the versions."""
        held: dict[int, list[str]] = {}
        for label in self._buffers.whole():
            if label.series == self._series and label.rank != self._rank:
                held.setdefault(label.rank, []).append(label.version)
        return list(held.items())

    def versions(
        self, holders: Sequence[tuple[Address, list[str]]], timeout: float
    ) -> dict[str, int]:
        """Return the versions that this rank can restore, and how many servers have each.

        `holders` are the other seats' servers that have some, each with its versions.
        """
        self._timeout = timeout
        for buffer in self._buffers.all:
            if (label := buffer.label) and is_from_trial(label.version, self._undone_update):
                buffer.clear()
        found = {(host, port): versions for (host, port), versions in holders}
        unseated = [address for address in self._former_servers if address not in found]
        former = {at: in_thread(partial(self._versions_at, at)) for at in unseated}
        found |= {address: asking.result() for address, asking in former.items()}
        for address, versions in found.items():
            for version in versions:
                self._sources.setdefault(version, []).append(address)
        own = self._buffers.versions(self._series, self._rank, self._buffers.own)
        return {
            version: (version in own) + len(set(self._sources.get(version, ())))
            for version in (*own, *self._sources)
            if not is_from_trial(version, self._undone_update)
        }

    def fetch(self, version: str, keeping: str | None = None) -> None:
        """Bring one of `versions()` into one of the rank's own buffers, unless it is there.

        The buffer with the version `keeping` is spared.
        """
        self._end_prefetch(unless_of=version)
        if version in self._buffers.versions(self._series, self._rank, self._buffers.own):
            return
        *first_choices, last_choice = self._sources[version]
        for address in first_choices:
            with contextlib.suppress(PeerLostError):
                self._fetch_from(address, version, keeping)
                return
        self._fetch_from(last_choice, version, keeping)

    def reserve(self, size: int) -> None:
        """Grow the rank's own buffers to `size` bytes. Call this before writing to them."""
        self._end_prefetch()
        self._memory.grow(self._buffers.own_in_use, size, f"rank {self._rank}'s two snapshots")

    def reserve_third_buffer(self, size: int) -> bool:
        """Give the rank's third buffer `size` bytes if the node can spare them. Return whether."""
        if not self._memory.can_spare(size):
            return False
        try:
            self._memory.grow(self._buffers.own[2:], size, "a third snapshot")
        except NoRoomError:
            return False
        return True

    def digests(self, version: str, names: Sequence[str], is_urgent: bool) -> dict[str, str]:
        """Return the digests of some tensors in one of the rank's own snapshots."""
        snapshot = self._buffers.read(self._series, self._rank, version)
        digests = snapshot.digests(names if is_urgent else giving_way(names))
        self._digests = {version: digests}
        return digests

    def signature(self, version: str) -> list[str]:
        """Return the names and digests of the largest tensors in one of the rank's snapshots."""
        snapshot = self._buffers.read(self._series, self._rank, version)
        sizes = ((entry.size, name) for name, entry in snapshot.entries.items())
        largest = [name for _, name in heapq.nlargest(_TENSORS_IN_A_SIGNATURE, sizes)]
        return [f"{name} {digest}" for name, digest in snapshot.digests(largest).items()]

    def set_neighbour(self, address: Address, timeout: float, version: str | None) -> None:
        """Send copies to `address`, beginning with `version`. No transfer may be under way."""
        if self._neighbour and self._neighbour.address == tuple(address):
            return
        neighbour = self._connect(address, timeout)
        with self._fingerprints_lock:
            for peer in filter(None, (self._neighbour, self._neighbour_for_fingerprints)):
                peer.close()
            self._neighbour, self._neighbour_for_fingerprints = neighbour, None
        # The version's fingerprint may have gone to the former neighbour already.
        if version and (fingerprint := self.fingerprint(version)):
            self._send_fingerprint(version, fingerprint)

    def send_copy(self, version: str, keeping: str | None, is_urgent: bool) -> None:
        """Copy a snapshot to the neighbour, which must not overwrite the version `keeping`."""
        if self._neighbour:
            snapshot = self._buffers.read(self._series, self._rank, version)
            known = self._digests.get(version, {})
            names = snapshot.entries.keys() - known.keys()
            digests = known | snapshot.digests(names if is_urgent else giving_way(names))
            self._buffers.offer(self._rank, version, digests)
            self._neighbour.send_copy(version, keeping, snapshot, digests)
        self._report("snapshot", step_of(version))

    def transferred(self) -> int:
        """Return a count of bytes that rises while `fetch`, `send_copy` or `reserve` progresses.

        Allocation counts too, because a large buffer takes many seconds to make.
        """
        prefetched = self._prefetch.transferred if self._prefetch else 0
        return self._transferred + prefetched + sum(one.allocated for one in self._buffers.own)

    def discard(self, version: str) -> None:
        """Drop one of the rank's own snapshots, which is wrong or has been rolled back."""
        for buffer in self._buffers.own:
            if (label := buffer.label) and label.version == version:
                buffer.clear()

    def fingerprint(self, version: str) -> Any:
        """Return the fingerprint of the step after a snapshot that has been fetched, or None."""
        return self._fingerprints and self._fingerprints.find(self._series, self._rank, version)

    def keep_fingerprint(self, version: str, fingerprint: Any) -> None:
        self._keep_own_fingerprint(version, fingerprint)
        self._send_fingerprint(version, fingerprint)

    def report(self, kind: str, *details: object) -> None:
        """Pass one of the messages that `server` lists on to the agent."""
        self._report(kind, *details)

    def keep_claim(self, prefix: str, owner: str) -> None:
        """Make the agent hold a `Claim` too, so that it lasts while the job has no workers."""
        self._report("claim", prefix, owner, self._rank)

    def prepare_saves(self, fields: list[Any]) -> bool:
        """Call this before any other method about saves. Return whether a save follows an exit."""
        order = SaveOrder._make(fields)
        self.saves = Saves(
            order,
            self._buffers,
            self._memory,
            self._series,
            self._rank,
            self._activity,
            self._report,
        )
        return not order.only_in_a_stop

    def load_saver(self, wait: bool) -> None:
        """Import torch now, and not in the first save."""
        if self.saves:
            futures.wait([self.saves.load_saver()], None if wait else 0)

    def is_saving(self) -> bool:
        return self.saves is not None and self.saves.is_busy()

    def save(self, version: str) -> None:
        """Begin a save. Return once the previous save has ended and the snapshot is copied."""
        assert self.saves
        self.saves.begin(version)

    def save_last(self, has_exited: bool, timeout: float | None) -> str | None:
        """Save the newest version that every rank has. Return an error message, or None.

        The other ranks have `timeout` seconds to call this too. A second call saves nothing more.
        """
        return self.saves.save_last(has_exited, timeout) if self.saves else None

    def _end_prefetch(self, unless_of: str = "") -> None:
        if self._prefetch:
            self._prefetch.end(wanted=(self._series, unless_of))

    def _versions_at(self, address: Address) -> list[str]:
        with (
            contextlib.suppress(PeerLostError),
            contextlib.closing(self._connect(address, _FORMER_SERVER_WAIT)) as peer,
        ):
            return peer.versions()
        return []

    def _fetch_from(self, address: Address, version: str, keeping: str | None) -> None:
        with contextlib.closing(self._connect(address, self._timeout)) as peer:
            # Keep `version`: if this node had another seat before, that seat's new node may be
            # fetching the same version from here.
            peer.fetch(version, free_of(self._buffers.own_in_use, version, keeping), self._memory)
            if self._fingerprints and (found := peer.fingerprint(version)):
                self._keep_own_fingerprint(version, found)

    def _send_fingerprint(self, version: str, fingerprint: Any) -> None:
        with self._fingerprints_lock:
            if self._neighbour:
                peer = self._neighbour_for_fingerprints
                peer = peer or self._connect(self._neighbour.address, self._timeout)
                self._neighbour_for_fingerprints = peer
                peer.send_fingerprint(version, fingerprint)

    def _keep_own_fingerprint(self, version: str, fingerprint: Any) -> None:
        if self._fingerprints:
            held = self._buffers.own_versions()
            self._fingerprints.keep(
                self._series, self._rank, version, fingerprint, is_copy=False, in_memory=held
            )

    def _connect(self, address: Address, timeout: float) -> Peer:
        host, port = address
        return Peer((host, port), self._secret, self._series, self._rank, timeout, self._count)

    def _count(self, size: int) -> None:
        self._transferred += size
