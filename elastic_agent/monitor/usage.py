"""What the workers' processes have used between two measurements. `meters` measures it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class ProcessUsage:
    """The use by all descendants of one keeper, without the keeper itself."""

    cpu: float = 0.0  # seconds, also of processes that have ended since the last measurement
    cpu_by_process: Mapping[int, float] = field(default_factory=dict)  # of the live ones, by id
    disk: int = 0  # bytes read and written, on local and on network file systems
    waits_for_disk: bool = False  # as in `fsync`, during which no counter changes
    network: Mapping[int, int] = field(default_factory=dict)  # bytes delivered, by process id
    stopped: Collection[int] = ()  # the processes that a signal has stopped
    is_traced: bool = False  # a debugger holds a process
    worker: int | None = None  # the id of the process that the keeper has started, while that runs
    is_keeper_stopped: bool = False


@dataclass(frozen=True)
class Usage:
    processes: Mapping[int, ProcessUsage] = field(default_factory=dict)  # by the keeper's id
    # A GPU reads or writes its memory. A kernel that only waits for its peers does not.
    is_gpu_working: bool = False
    rdma: int = 0  # bytes on the node's RDMA devices, which cannot be counted by process


class UsageMeter(Protocol):
    async def measure(self, keepers: Collection[int]) -> Usage | None:
        """Return the use since the last call, or None if it cannot be measured. Never raises.

        The first call after `reset` reports which processes are stopped, but no use.
        """

    def reset(self) -> None:
        """Forget the last measurement."""
