"""Attributes network traffic to processes.

TCP connections are counted one by one. The counters of a namespace's interfaces also include other
programs' traffic, so they are used only for what the connections cannot show:

- A process whose connections cannot be listed gets all the traffic of its namespace.
- A process that opens or closes a connection may have had others, which lived only between two
  readings. It gets the traffic that no open connection explains.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from elastic_agent.monitor.meters.sock_diag import Connection, tcp_connections
from elastic_agent.process.inspection import read_or_empty


@dataclass(frozen=True)
class Network:
    own_namespace: str  # the agent's
    namespaces: Mapping[int, str]  # by process id; "" if the agent may not inspect the process
    interface_bytes: Mapping[str, int]  # by namespace
    connections: Mapping[int, Connection] | None  # in the agent's namespace, if they can be listed
    owners: Mapping[int, int]  # the process id for each of the workers' connections


def read_network(files: Mapping[int, Sequence[str]]) -> Network:
    """`files` has the open files of each process, with parents before children. This blocks."""
    namespaces = {pid: _namespace_of(pid) for pid in files}
    interface_bytes: dict[str, int] = {}
    for pid, namespace in namespaces.items():
        if namespace not in interface_bytes and (count := _interface_bytes(pid)) is not None:
            interface_bytes[namespace] = count
    try:
        connections = tcp_connections()
    except OSError:
        connections = None
    ids = {f"socket:[{each.inode}]": key for key, each in (connections or {}).items()}
    owners: dict[int, int] = {}
    for pid, paths in files.items():
        for path in ids.keys() & paths:
            owners.setdefault(ids[path], pid)  # A forked child holds its parent's sockets too.
    return Network(_namespace_of(os.getpid()), namespaces, interface_bytes, connections, owners)


class Traffic:
    """The traffic between two readings."""

    def __init__(self, before: Network, after: Network) -> None:
        self._after = after
        self._is_listed = before.connections is not None and after.connections is not None
        self._by_namespace = {
            namespace: count - before.interface_bytes.get(namespace, count)
            for namespace, count in after.interface_bytes.items()
        }
        self._by_process: Counter[int] = Counter()
        self._unexplained = self._by_namespace.get(after.own_namespace, 0)
        if before.connections is not None and after.connections is not None:
            for key, connection in after.connections.items():
                earlier = before.connections.get(key)
                if not (earlier or connection.inode):
                    continue  # It is new and already closed, so it may have been a worker's.
                delivered = connection.delivered - (earlier.delivered if earlier else 0)
                self._unexplained -= delivered
                if owner := after.owners.get(key) or before.owners.get(key):
                    self._by_process[owner] += delivered
        self._reconnecting = {pid for _, pid in before.owners.items() ^ after.owners.items()}

    def of_tree(self, pids: Sequence[int]) -> dict[int, int]:
        """Return the bytes of each process that has any. A namespace counts once for each tree."""
        counts = Counter({pid: self._by_process[pid] for pid in pids})
        counted = set()
        for pid in pids:
            namespace = self._after.namespaces.get(pid)
            if namespace is None or namespace in counted:
                continue
            if not self._is_listed or namespace != self._after.own_namespace:
                counts[pid] += max(0, self._by_namespace.get(namespace, 0))
                counted.add(namespace)
            elif pid in self._reconnecting:
                counts[pid] += max(0, self._unexplained)
                counted.add(namespace)
        return dict(+counts)


def _namespace_of(pid: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return ""


def _interface_bytes(pid: int) -> int | None:
    """Count the bytes received and sent in a process's namespace. None if it has ended."""
    lines = read_or_empty(f"/proc/{pid}/net/dev").splitlines()[2:]
    rows = [line.rpartition(b":")[2].split() for line in lines]
    return sum(int(row[0]) + int(row[8]) for row in rows) if rows else None
