"""The protocol with which nodes copy and fetch each other's snapshots.

A request is [question, series, rank, ...]. A snapshot's bytes are followed by a message, which
authenticates them and says that nothing overwrote them meanwhile. Only then is the buffer sealed.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from elastic_agent.runtime.errors import NoRoomError, PeerLostError
from elastic_agent.runtime.snapshots.buffer import Buffer, Label, Layout
from elastic_agent.runtime.snapshots.buffers import Buffers, Snapshot, free_of
from elastic_agent.runtime.snapshots.channel import Channel
from elastic_agent.runtime.snapshots.fingerprints import Fingerprints
from elastic_agent.runtime.snapshots.memory import Memory

# How long a caller has to prove that it knows the secret.
_GREETING_WAIT = 10.0


class Peer:
    """One rank's connection to another node's server. Only one thread at a time may use it."""

    def __init__(
        self,
        address: tuple[str, int],
        secret: str,
        series: str,
        rank: int,
        timeout: float,
        on_bytes: Callable[[int], None] = lambda count: None,
    ) -> None:
        """`timeout` limits each wait without progress, and not a whole transfer."""
        self.address, self._series, self._rank = address, series, rank
        with self._as_peer_lost():
            connection = socket.create_connection(address, timeout)
            self._channel = Channel(connection, secret, is_caller=True)
        self._channel.on_bytes = on_bytes

    def versions(self) -> list[str]:
        with self._asking("versions") as channel:
            return list(channel.receive())

    def held(self) -> list[tuple[str, str]]:
        """Return the series and the version of each of the rank's snapshots, in any series."""
        with self._asking("held") as channel:
            return [(series, version) for series, version in channel.receive()]

    def fetch(self, version: str, buffer: Buffer, memory: Memory) -> None:
        with self._asking("fetch", version) as channel:
            layout = Layout.of(channel.receive())
            memory.grow([buffer], layout.size, f"rank {self._rank}'s snapshot")
            _receive(channel, buffer, layout, Label(self._series, self._rank, version))

    def send_copy(
        self, version: str, keeping: str | None, snapshot: Snapshot, digests: Mapping[str, str]
    ) -> None:
        """Return once the peer has the copy. The peer does not overwrite the version `keeping`."""
        with self._asking("copy", version, keeping, snapshot.entries, digests) as channel:
            answer = channel.receive()
            if "no room" in answer:
                raise NoRoomError(f"on {self.address[0]}, {answer['no room']}")
            if "wanted" in answer:
                _send(channel, snapshot, answer["wanted"])
                channel.receive()

    def fingerprint(self, version: str) -> Any:
        with self._asking("fingerprint", version) as channel:
            return channel.receive()

    def send_fingerprint(self, version: str, fingerprint: Any) -> None:
        with self._asking("keep fingerprint", version, fingerprint):
            pass  # There is no answer.

    def cut_off(self) -> None:
        """Make the call that another thread is in fail."""
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._channel.socket.close()

    @contextlib.contextmanager
    def _asking(self, question: str, *details: object) -> Iterator[Channel]:
        with self._as_peer_lost():
            self._channel.send([question, self._series, self._rank, *details])
            yield self._channel

    @contextlib.contextmanager
    def _as_peer_lost(self) -> Iterator[None]:
        who = f"{self.address[0]}, which has rank {self._rank}'s copy at port {self.address[1]},"
        try:
            yield
        except TimeoutError:
            raise PeerLostError(f"{who} has not answered") from None
        except OSError as error:
            raise PeerLostError(f"{who} is gone: {error}") from None


def serve(
    connection: socket.socket,
    secret: str,
    ranks: Sequence[Buffers],
    memory: Memory,
    fingerprints: Fingerprints,
) -> None:
    """Answer one peer until it hangs up. A copy goes to the same local rank as its owner's."""
    with connection, contextlib.suppress(OSError, LookupError):
        connection.settimeout(_GREETING_WAIT)
        channel = Channel(connection, secret, is_caller=False)
        connection.settimeout(None)
        while True:
            question, series, rank, *details = channel.receive()
            buffers = ranks[rank % len(ranks)]
            if question == "versions":
                channel.send(buffers.versions(series, rank, buffers.all))
            elif question == "held":
                labels = (label for label in buffers.whole() if label.rank == rank)
                channel.send([(label.series, label.version) for label in labels])
            elif question == "fetch":
                snapshot = buffers.read(series, rank, *details)
                channel.send(snapshot.entries)
                _send(channel, snapshot, list(snapshot.entries))
            elif question == "fingerprint":
                channel.send(fingerprints.find(series, rank, *details))
            elif question == "keep fingerprint":
                version, fingerprint = details
                held = buffers.own_versions()  # All ranks have the same versions.
                fingerprints.keep(series, rank, version, fingerprint, is_copy=True, in_memory=held)
            else:
                _receive_copy(channel, buffers, memory, series, rank, *details)


def _receive_copy(
    channel: Channel,
    buffers: Buffers,
    memory: Memory,
    series: str,
    rank: int,
    version: str,
    keeping: str | None,
    manifest: Mapping[str, Any],
    digests: Mapping[str, str],
) -> None:
    lender, ours = buffers.wait_for_offer(version)
    if version in buffers.versions(series, rank, buffers.copies):
        channel.send({})
        return
    entries = {
        name: entry._replace(is_borrowed=ours.get(name) == digests[name])
        for name, entry in Layout.of(manifest).entries.items()
    }
    # Any rank's copy of `keeping` is spared: after seats have moved, it may be that rank's only
    # copy. If two ranks' copies have that version, the sender's has priority.
    others = [one for one in buffers.copies if (one.label or ())[1:3] != (rank, keeping)]
    layout, buffer = Layout(entries), free_of(others or buffers.copies, keeping)
    try:
        memory.resize(buffer, layout.size, f"a copy of rank {rank}'s snapshot")
    except NoRoomError as error:
        channel.send({"no room": str(error)})
        return
    wanted = [name for name, entry in entries.items() if not entry.is_borrowed]
    channel.send({"wanted": wanted})
    borrows = len(wanted) < len(entries)
    label = Label(series, rank, version, lender=lender if borrows else None)
    _receive(channel, buffer, layout, label)
    channel.send("kept")


def _send(channel: Channel, snapshot: Snapshot, names: Sequence[str]) -> None:
    channel.send_bytes(snapshot.data[name] for name in names)
    snapshot.check()
    channel.send("intact")


def _receive(channel: Channel, buffer: Buffer, layout: Layout, label: Label) -> None:
    channel.receive_bytes(buffer.begin(layout).values())
    channel.receive()
    buffer.seal(label)
