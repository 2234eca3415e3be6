"""What an agent asks of a scheduler that gives a job all its nodes at once, for a limited time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rendezvous.arbiter.arbiter import Leadership
from rendezvous.member.member import Member
from rendezvous.records.faults import AllocationEnd
from rendezvous.records.job import Verdict
from rendezvous.records.nodes import Exclusion


@dataclass(frozen=True)
class ExitContext:
    """What an agent knows when it leaves. Acting on that takes no store."""

    verdict: Verdict | None
    end: AllocationEnd | None
    exclusions: Sequence[Exclusion]
    was_arbiter: bool
    was_signalled: bool
    began_at_step_0: bool  # The training was seen to start from step 0 after a requeue.


class Allocation(Protocol):
    @property
    def agents(self) -> int:
        """How many the scheduler has started."""

    @property
    def is_managed(self) -> bool:
        """Whether the agents stop the job in time and requeue it. If not, a script may."""

    @property
    def longest_grace(self) -> float:
        """What workers can be given once the scheduler has signalled them."""

    async def end(self) -> AllocationEnd | None:
        """Call this after a signal. Return None if that was not for the whole job."""

    async def watch(self, leave: Callable[[AllocationEnd | None], None], member: Member) -> None:
        """Call `leave` when this agent must go, with the reason if all others must too."""

    async def watch_nodes(self, leadership: Leadership) -> None:
        """The arbiter's task. It runs until cancelled."""

    def finish(self, exit_context: ExitContext) -> None:
        """Requeue the job, or see to it that it ends. This blocks, and a signal may end it."""
