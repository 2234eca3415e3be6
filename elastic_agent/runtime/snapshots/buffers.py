"""A rank's five buffers, which bound the memory that its snapshots take.

Two hold the rank's own snapshots, and two hold copies from a rank in another seat. In each pair,
one buffer keeps the last complete snapshot while the next is written to the other. A copy borrows
(does not store again) the tensors that are equal on both ranks, so under DDP it is almost empty.

A third buffer of the rank's own stays empty unless transfers are slow. It then takes the snapshots
that are due while one buffer is still being sent.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from elastic_agent.runtime.snapshots.buffer import Buffer, Entry, Label, digest_of

OWN_PER_RANK, PER_RANK = 3, 5


@dataclass(frozen=True)
class Snapshot:
    """A view of buffers that may be overwritten at any time, so call `check` after reading it."""

    entries: Mapping[str, Entry]
    data: Mapping[str, memoryview]
    sources: Mapping[Buffer, Label]

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: digest_of(self.entries[name], self.data[name]) for name in names}

    def check(self) -> None:
        if any(buffer.label != label for buffer, label in self.sources.items()):
            raise LookupError("the snapshot was overwritten while it was read")


class Buffers:
    def __init__(self, fds: Sequence[int]) -> None:
        self.all = [Buffer(fd) for fd in fds]
        self.own, self.copies = self.all[:OWN_PER_RANK], self.all[OWN_PER_RANK:]
        self._offered = threading.Condition()
        self._lendable: tuple[str, int, dict[str, str]] = ("", 0, {})  # version, rank, digests

    @property
    def own_in_use(self) -> list[Buffer]:
        """The first two of the rank's own buffers, and the third once that has memory."""
        return [*self.own[:2], *(buffer for buffer in self.own[2:] if buffer.capacity)]

    def own_versions(self) -> set[str]:
        return {label.version for buffer in self.own if (label := buffer.label)}

    def versions(
        self, series: str, rank: int, among: Sequence[Buffer], *, at_exit: bool = False
    ) -> list[str]:
        """Return the versions of that rank's snapshots that are whole in the buffers `among`."""
        labels = filter(None, (buffer.label for buffer in among))
        return [
            label.version
            for label in labels
            if (label.series, label.rank) == (series, rank)
            and (at_exit or not label.at_exit)
            and self._sources(series, rank, label.version, among)
        ]

    def whole(self) -> list[Label]:
        """Return the labels of all whole snapshots, own and copies, except `at_exit` ones."""
        labels = filter(None, (buffer.label for buffer in self.all))
        return [one for one in labels if one.version in self.versions(*one[:2], self.all)]

    def read(self, series: str, rank: int, version: str) -> Snapshot:
        """Raise `LookupError` if the snapshot is not here."""
        if not (sources := self._sources(series, rank, version, self.all)):
            raise LookupError(f"rank {rank}'s snapshot has been overwritten")
        (layout, data), *lenders = (buffer.read() for buffer in sources)
        data = (lenders[0][1] if lenders else {}) | data
        entries = {name: e._replace(is_borrowed=False) for name, e in layout.entries.items()}
        return Snapshot(entries, {name: data[name] for name in entries}, sources)

    def offer(self, rank: int, version: str, digests: dict[str, str]) -> None:
        """Let a copy of this version borrow from the rank's own snapshot, which has `digests`."""
        with self._offered:
            self._lendable = version, rank, digests
            self._offered.notify_all()

    def wait_for_offer(self, version: str) -> tuple[int, dict[str, str]]:
        """Wait for the local rank to `offer` this version. Return that rank and its digests."""
        with self._offered:
            self._offered.wait_for(lambda: self._lendable[0] == version)
            return self._lendable[1:]

    def unmap(self) -> None:
        for buffer in self.all:
            buffer.unmap()

    def _sources(
        self, series: str, rank: int, version: str, among: Sequence[Buffer]
    ) -> dict[Buffer, Label]:
        """Return the snapshot's buffer and any that it borrows from, or {} if one is missing."""
        found = _find(among, series, rank, version)
        for label in found.values():
            if label.lender is not None:
                lent = _find(self.own, None, label.lender, version)
                return found | lent if lent else {}
        return found


def free_of(buffers: Sequence[Buffer], *keeping: str | None) -> Buffer:
    """Return the buffer to overwrite next, sparing those with one of the versions `keeping`.

    After seats have moved, two may have one version. The older one then belongs to another rank.
    """

    def worth(buffer: Buffer) -> tuple[bool, str, float]:
        if (label := buffer.label) is None:
            return False, "", 0
        return label.version in keeping, label.version, label.sealed_at

    return min(buffers, key=worth)


def _find(
    buffers: Sequence[Buffer], series: str | None, rank: int, version: str
) -> dict[Buffer, Label]:
    """Return the first buffer that has the snapshot, with its label, or {}."""
    for buffer in buffers:
        label = buffer.label
        if label and label[1:3] == (rank, version) and series in (None, label.series):
            return {buffer: label}
    return {}
