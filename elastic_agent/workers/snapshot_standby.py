"""Starts the next round's snapshot server ahead of that round, and has a spare's buffers made."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from elastic_agent.process.threads import in_thread
from elastic_agent.runtime import local_channel
from elastic_agent.runtime.snapshot_server import server
from elastic_agent.runtime.snapshots import numa
from elastic_agent.runtime.snapshots.buffers import Buffers
from elastic_agent.runtime.snapshots.memory import Memory, amount
from elastic_agent.workers.snapshot_child import (
    SnapshotChild,
    SnapshotMemory,
    cancel,
    snapshot_child,
)
from rendezvous.records.state import BufferSizes
from rendezvous.util.aio import Condition, forever

log = logging.getLogger(__name__)


class RankGpus:
    """Guesses that each local rank uses the GPU of its number, to place buffers before it says."""

    def __init__(self, find_addresses: Callable[[], list[str]]) -> None:
        self._find_addresses = find_addresses
        self._finding: asyncio.Future[list[str]] | None = None

    async def addresses(self) -> list[str]:
        return await asyncio.shield(self._find())

    def when_known(self, use: Callable[[list[str]], None]) -> None:
        self._find().add_done_callback(lambda finding: use(finding.result()))

    def _find(self) -> asyncio.Future[list[str]]:
        self._finding = self._finding or in_thread(
            lambda: self._find_addresses() if numa.has_several_nodes() else []
        )
        return self._finding


class Standby:
    """One round's snapshot server, and the address at which that round's workers reach it.

    The server touches no snapshot until it gets its `Setup`.
    """

    def __init__(self) -> None:
        self.address = local_channel.new_address()
        self.listener = local_channel.listen(self.address)
        self._child: SnapshotChild | None = None  # while it lives, if it was started early
        self._keeping: asyncio.Task[None] | None = None
        self._changed = Condition()

    def start_early(self, memory: SnapshotMemory, silence_limit: float) -> None:
        self._keeping = self._keeping or asyncio.create_task(self._keep(memory, silence_limit))

    async def allocate(self, memory: SnapshotMemory, sizes: BufferSizes, gpus: RankGpus) -> None:
        """Have a spare's buffers made, if that leaves enough memory for others on this machine."""
        buffers = [buffer for fds in memory.buffers for buffer in Buffers(fds).all]
        total = 2 * (sizes.own + sizes.copies) * len(memory.buffers)
        if not Memory(buffers).can_spare(total - sum(buffer.capacity for buffer in buffers)):
            log.info(
                "memory is short, so this spare allocates the %s for snapshots only once it has a "
                "seat.",
                amount(total),
            )
            return
        addresses = await gpus.addresses()
        await self._changed.until(lambda: self._child)
        assert self._child
        log.info("this spare allocates %s for snapshots.", amount(total))
        self._child.send("allocate", memory.buffers, sizes.own, sizes.copies, addresses)

    @contextlib.asynccontextmanager
    async def running(
        self, memory: SnapshotMemory, silence_limit: float
    ) -> AsyncIterator[SnapshotChild]:
        """Yield the server, which is started now if none waits. Kill it when the block ends."""
        try:
            if self._child:
                yield self._child
                return
        finally:
            await cancel(self._keeping)
        async with self._new_child(memory, silence_limit) as child:
            yield child

    def abandon(self) -> None:
        self.listener.close()
        if self._keeping:
            self._keeping.cancel()

    async def close(self) -> None:
        self.listener.close()
        await cancel(self._keeping)

    async def _keep(self, memory: SnapshotMemory, silence_limit: float) -> None:
        with contextlib.suppress(OSError):  # The round tries again, and reports the error.
            async with self._new_child(memory, silence_limit) as self._child:
                self._changed.notify()
                await self._child.process.ended()
                self._child = None
                await forever()  # A round may still be reading the server's last messages.

    def _new_child(
        self, memory: SnapshotMemory, silence_limit: float
    ) -> contextlib.AbstractAsyncContextManager[SnapshotChild]:
        fds = [memory.for_peers.fileno(), *memory.files, self.listener.fileno()]
        return snapshot_child(server.__name__, fds, silence_limit)
