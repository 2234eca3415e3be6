"""What an agent asks of a scheduler that it can talk to, whichever provider the job has."""

from collections.abc import Sequence
from typing import Protocol

from rendezvous.embedded.job_copy import JobCopy
from rendezvous.records.agents import Seat


class Scheduler(Protocol):
    """Its methods end in bounded time, and may raise `ProviderError`."""

    async def is_suspended(self) -> bool: ...

    async def out_of_memory(self, seats: Sequence[Seat], timeout: float) -> dict[str, str]:
        """The agents that were killed for that, with the evidence. Wait so long for news."""

    async def ended(self, seats: Sequence[Seat]) -> list[Seat]:
        """Those whose agents are known to run no more."""

    async def remove_stuck_agents(self) -> None:
        """Let go of agents on dead nodes that are in the way of their replacements."""

    async def load_copy(self) -> JobCopy | None: ...

    async def save_copy(self, copy: JobCopy) -> None: ...

    async def clean_up(self) -> None:
        """The job has its verdict."""
