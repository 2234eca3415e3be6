"""A torch `Store` whose server is `elastic_agent.meeting_server`, on some agent's port."""

import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from elastic_agent.runtime.snapshots.channel import Channel

CONNECT_WAIT = 30.0
_RECONNECT_AFTER = 0.2
_DEFAULT_TIMEOUT = timedelta(seconds=90)


class MeetingStore(dist.Store):
    """Thread-safe. Keep a reference to the store for as long as torch uses it."""

    def __init__(self, address: str, port: int, name: str, secret: str, seconds: float) -> None:
        """Connect, and wait up to `seconds` for the host to start serving the meeting `name`."""
        super().__init__()
        self._address, self._name, self._secret = (address, port), name, secret
        self._idle: list[Channel] = []
        deadline = time.monotonic() + seconds
        while not self._idle:
            try:
                self._idle.append(self._connect())
            except OSError as error:
                if time.monotonic() > deadline:
                    raise self._lost(error) from None
                time.sleep(_RECONNECT_AFTER)

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _as_text(value))

    def get(self, key: str) -> bytes:
        while (value := self._ask("get", key)) is None:
            self.wait([key])
        return str(value).encode("latin-1")

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        stored = self._ask("compare_set", key, _as_text(expected), _as_text(desired))
        return str(stored).encode("latin-1")

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key))

    deleteKey = delete_key  # the name under which torch's C++ looks for it

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._ask("wait", key, 0) for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta = _DEFAULT_TIMEOUT) -> None:
        for key in keys:
            if not self._ask("wait", key, timeout.total_seconds()):
                raise dist.DistStoreError(f"nobody has set {key} in {timeout}")

    def clone(self) -> "MeetingStore":
        return self

    def _ask(self, *request: object) -> Any:
        """Send a request on an idle connection, so that one thread's wait blocks no other."""
        try:
            try:
                channel = self._idle.pop()
            except IndexError:
                channel = self._connect()
            channel.send(request)
            answer = channel.receive()
        except OSError as error:
            raise self._lost(error) from None
        self._idle.append(channel)
        return answer

    def _connect(self) -> Channel:
        connection = socket.create_connection(self._address, CONNECT_WAIT)
        channel = Channel.calling(connection, self._name, self._secret)
        connection.settimeout(None)
        return channel

    def _lost(self, error: OSError) -> Exception:
        return dist.DistNetworkError(f"cannot reach the agent at {self._address[0]}: {error}")


def _as_text(value: str | bytes) -> str:
    """Values travel as Latin-1, which maps any bytes one to one."""
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")
