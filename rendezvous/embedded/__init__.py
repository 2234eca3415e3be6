"""An etcd that one of the job's own agents runs, and that another takes over when it is lost.

`core.takeover` has the rules, and `succession` applies them. The processes and ports are a `Site`.
"""

from collections.abc import Callable
from typing import Protocol

from rendezvous.core.takeover import Answer, Call
from rendezvous.records import Endpoint
from rendezvous.store import Store


class Site(Protocol):
    """What one agent's machine does for the embedded etcd."""

    peer_port: int
    can_run_etcd: bool

    def open_store(self, etcd: Endpoint) -> Store: ...

    async def answer_calls(self, answer: Callable[[Call], Answer]) -> None:
        """Until cancelled."""

    async def call(self, peer: Endpoint, call: Call) -> Answer:
        """Raises `OSError`, which is `ConnectionRefusedError` if that agent's process is gone."""

    async def run_first_etcd(self, on_start: Callable[[], object]) -> None:
        """Until cancelled, run an etcd on the job's port, as soon as no other agent here does."""

    async def run_etcd(self, on_start: Callable[[int], object]) -> None:
        """Until cancelled, run an empty etcd on a new port. Raises `UsageError` if it cannot."""

    async def forward(self, etcd: Endpoint) -> None:
        """Until cancelled, pass on what comes to the job's port, unless another agent here does."""
