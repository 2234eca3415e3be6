"""An etcd that one of the job's own agents runs, and that another takes over when it is lost.

`core.takeover` has the rules, and `failover` applies them. An `EtcdHost` runs the processes.
"""

from collections.abc import Callable
from typing import Protocol

from rendezvous.liveness.peer_calls import Peers
from rendezvous.records.base import Endpoint
from rendezvous.store import Store


class EtcdHost(Peers, Protocol):
    """What one agent's machine does for the embedded etcd."""

    can_run_etcd: bool

    def open_store(self, etcd: Endpoint) -> Store: ...

    async def run_first_etcd(self, on_start: Callable[[], object]) -> None:
        """Until cancelled, run an etcd on the job's port, as soon as no other agent here does."""

    async def run_etcd(self, on_start: Callable[[int], object]) -> None:
        """Until cancelled, run an empty etcd on a new port. Raises `UsageError` if it cannot."""

    async def forward(self, etcd: Endpoint) -> None:
        """Until cancelled, pass on what comes to the job's port, unless another agent here does."""
