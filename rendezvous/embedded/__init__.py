"""The embedded etcd: one of the job's agents runs it, and another takes over if it is lost.

`core.takeover` has the rules, and `failover` applies them. An `EtcdHost` runs the processes.
"""

from collections.abc import Callable
from typing import Protocol

from rendezvous.liveness.peer_calls import Peers
from rendezvous.records.base import Endpoint
from rendezvous.store import Store


class EtcdHost(Peers, Protocol):
    """Runs etcd processes and forwards ports on one agent's machine."""

    can_run_etcd: bool

    def open_store(self, etcd: Endpoint) -> Store: ...

    async def run_first_etcd(self, on_start: Callable[[], object]) -> None:
        """Wait until no other local agent has the job's port. Run etcd on it until cancelled."""

    async def run_etcd(self, on_start: Callable[[int], object]) -> None:
        """Run an empty etcd on a new port until cancelled. Raises `UsageError` if that fails."""

    async def forward(self, etcd: Endpoint) -> None:
        """Forward the job's port to `etcd` until cancelled, unless another local agent does."""
