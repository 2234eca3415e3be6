"""Allocates a spare's buffers, in the snapshot server that waits for the spare's first round."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent import futures
from functools import partial

from elastic_agent.runtime.errors import NoRoomError
from elastic_agent.runtime.snapshots import numa
from elastic_agent.runtime.snapshots.buffer import Buffer
from elastic_agent.runtime.snapshots.buffers import Buffers
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.threads import in_thread

_STEP = 128 << 20  # A round that begins meanwhile waits for one such step.


def wanted_sizes(buffers: Buffers, own: int, copies: int) -> list[tuple[Buffer, int]]:
    """Return a rank's buffers with their sizes, in the order in which a round needs them."""
    first, second = buffers.own[:2]
    return [(first, own), (buffers.copies[0], copies), (second, own), (buffers.copies[1], copies)]


class SpareBuffers:
    def __init__(
        self, fds: Sequence[Sequence[int]], own: int, copies: int, gpus: list[str]
    ) -> None:
        """Begin to allocate. `fds` and the PCI addresses of the `gpus` are by local rank."""
        ranks = [Buffers(of_a_rank) for of_a_rank in fds]
        self._memory = Memory([buffer for buffers in ranks for buffer in buffers.all])
        self._must_stop = threading.Event()
        self._threads = [
            in_thread(partial(self._allocate, wanted_sizes(buffers, own, copies), gpus, local_rank))
            for local_rank, buffers in enumerate(ranks)
        ]

    def stop(self) -> None:
        """Keep what is allocated. The round allocates the rest when it needs it."""
        self._must_stop.set()
        futures.wait(self._threads)

    def _allocate(self, sizes: list[tuple[Buffer, int]], gpus: list[str], local_rank: int) -> None:
        numa.move_thread_to_gpu(gpus, local_rank)
        with contextlib.suppress(NoRoomError):
            for buffer, size in sizes:
                for part in [*range(_STEP, size, _STEP), size]:
                    # Something else on this machine may have taken the memory since the last step.
                    if self._must_stop.is_set() or not self._memory.can_spare(_STEP):
                        return
                    self._memory.grow([buffer], part, "a spare's buffer")
