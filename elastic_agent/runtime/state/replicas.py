"""The snapshots that a worker holds: its own, and a copy of one other rank's.

A copy shares every tensor that is the same on both ranks, so under DDP it costs almost nothing.
Copies travel on connections of their own, which no abort of a collective can garble. A replacement
node may run a later release than its peers, so the words on those connections must not change.
"""

import contextlib
import json
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import IO, Any

import torch

from elastic_agent.runtime.state.snapshot import Snapshot, bytes_of

_LONGEST_LINE = 64 << 20


class PeerLostError(ConnectionError):
    """The rank that holds this one's copy does not answer."""


class Replicas:
    """The snapshots in this process's memory, which are kept from one round to the next."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._held: dict[tuple[int, int], Snapshot] = {}

    def keep(self, snapshot: Snapshot) -> None:
        with self.changed:
            self._held[snapshot.rank, snapshot.step] = snapshot
            self.changed.notify_all()

    def get(self, rank: int, step: int) -> Snapshot | None:
        return self._held.get((rank, step))

    def of(self, rank: int) -> dict[int, Snapshot]:
        """Return the snapshots of one rank, by step."""
        with self.changed:
            return {step: s for (owner, step), s in self._held.items() if owner == rank}

    def forget(self, *, before: int = 0, after: float = float("inf")) -> None:
        with self.changed:
            self._held = {key: s for key, s in self._held.items() if before <= s.step <= after}

    def dump(self, path: str) -> None:
        with self.changed, open(path, "wb") as file:
            _send(file, len(self._held))
            for snapshot in self._held.values():
                _write(file, snapshot, list(snapshot.tensors))

    def load(self, path: str) -> None:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            for _ in range(_receive(file)):
                self.keep(_read(file, {}))


class Replicator:
    """One round's two connections: to the holder of our copy, and from the rank whose we hold."""

    def __init__(self, replicas: Replicas, rank: int, timeout: timedelta) -> None:
        self._replicas, self._rank, self._timeout = replicas, rank, timeout
        self._token = secrets.token_hex(16)
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        self._listener = socket.create_server(
            ("", 0), family=family, dualstack_ipv6=family == socket.AF_INET6
        )
        self._listener.settimeout(None)
        self._sockets = [self._listener]
        self._is_cut_off = False
        self._holder: IO[bytes] | None = None
        self._thread = threading.Thread(target=self._accept, name="resilient-replicas", daemon=True)
        self._thread.start()

    def contact(self, toward: str) -> list[Any]:
        """What `connect` needs, with the address from which this node reaches `toward`."""
        family, kind, _, _, peer = socket.getaddrinfo(toward, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return [probe.getsockname()[0], self._listener.getsockname()[1], self._token]

    def connect(self, contact: list[Any]) -> None:
        address, port, token = contact
        with _as_peer_lost():
            connection = socket.create_connection((address, port), 5)
            self._holder = self._open(connection, self._timeout.total_seconds())
            _send(self._holder, token)

    def steps_held(self) -> list[int]:
        with self._asking("steps") as holder:
            return list(_receive(holder))

    def fetch(self, step: int) -> Snapshot:
        with self._asking("fetch", step) as holder:
            return _read(holder, {})

    def send_copy(self, snapshot: Snapshot) -> None:
        with self._asking("deposit", snapshot.step, snapshot.digests) as holder:
            _write(holder, snapshot, _receive(holder))
            _receive(holder)

    def cut_off(self) -> None:
        """Free every thread that waits here. Any thread may call this."""
        with self._replicas.changed:
            self._is_cut_off = True
            self._replicas.changed.notify_all()
            for connection in self._sockets:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut_off()
        self._thread.join()
        if self._holder:
            with contextlib.suppress(OSError):
                self._holder.close()
        for connection in self._sockets:
            connection.close()

    @contextlib.contextmanager
    def _asking(self, *question: object) -> Iterator[IO[bytes]]:
        assert self._holder
        with _as_peer_lost():
            _send(self._holder, [self._rank, *question])
            yield self._holder

    def _open(self, connection: socket.socket, timeout: float | None) -> IO[bytes]:
        with self._replicas.changed:
            self._sockets.append(connection)
            if self._is_cut_off:
                raise ConnectionError("the round is over")
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection.makefile("rwb")  # type: ignore[return-value]

    def _accept(self) -> None:
        """Serve the first caller that has the token. Only one rank is given it."""
        expected = f"{json.dumps(self._token)}\n".encode()
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.settimeout(2)
                with contextlib.suppress(OSError):
                    if secrets.compare_digest(
                        connection.recv(len(expected), socket.MSG_WAITALL), expected
                    ):
                        break
                connection.close()
            self._listener.shutdown(socket.SHUT_RDWR)
            with self._open(connection, None) as owner:
                while True:
                    self._answer(owner, *_receive(owner))

    def _answer(self, owner: IO[bytes], rank: int, question: str, *details: Any) -> None:
        if question == "steps":
            _send(owner, list(self._replicas.of(rank)))
        elif question == "deposit":
            self._receive_copy(owner, *details)
        elif snapshot := self._replicas.get(rank, *details):
            _write(owner, snapshot, list(snapshot.tensors))

    def _receive_copy(self, owner: IO[bytes], step: int, digests: dict[str, str]) -> None:
        replicas = self._replicas
        with replicas.changed:
            replicas.changed.wait_for(lambda: self._is_cut_off or replicas.get(self._rank, step))
            own = replicas.get(self._rank, step)
        if own is None:
            raise ConnectionError("the round is over")
        same = {
            name: own.tensors[name] for name in digests if own.digests.get(name) == digests[name]
        }
        _send(owner, [name for name in digests if name not in same])
        replicas.keep(_read(owner, same))
        _send(owner, "kept")


@contextlib.contextmanager
def _as_peer_lost() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise PeerLostError("the rank that holds this one's copy has not answered") from None
    except OSError as error:
        raise PeerLostError(f"the rank that holds this one's copy is gone: {error}") from None


def _send(file: IO[bytes], value: object) -> None:
    file.write(json.dumps(value).encode() + b"\n")
    file.flush()


def _receive(file: IO[bytes]) -> Any:
    if not (line := file.readline(_LONGEST_LINE)).endswith(b"\n"):
        raise ConnectionError("the connection was closed")
    return json.loads(line)


def _write(file: IO[bytes], snapshot: Snapshot, names: list[str]) -> None:
    tensors = {name: snapshot.tensors[name] for name in names}
    layouts = {name: (str(t.dtype).removeprefix("torch."), t.shape) for name, t in tensors.items()}
    _send(file, [snapshot.rank, snapshot.step, snapshot.digests, layouts])
    for tensor in tensors.values():
        file.write(bytes_of(tensor))
    file.flush()


def _read(file: Any, shared: Mapping[str, torch.Tensor]) -> Snapshot:
    rank, step, digests, layouts = _receive(file)
    tensors = dict(shared)
    for name, (dtype, shape) in layouts.items():
        tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if file.readinto(space := bytes_of(tensors[name])) != len(space):
            raise ConnectionError("the connection was closed")
    return Snapshot(rank, step, tensors, digests)
