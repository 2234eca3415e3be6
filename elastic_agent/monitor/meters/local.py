"""Takes the readings off the event loop, and reports the difference between each two."""

import asyncio
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from elastic_agent.monitor.meters import accounting, rdma
from elastic_agent.monitor.meters.bounded import BoundedCall
from elastic_agent.monitor.meters.gpu import is_gpu_working
from elastic_agent.monitor.meters.network import Network, Traffic, read_network
from elastic_agent.monitor.meters.processes import Tree, read_tree
from elastic_agent.monitor.usage import ProcessUsage, Usage
from elastic_agent.process.inspection import GPU_DEVICE, open_files

_TIMEOUT = 1.0


@dataclass(frozen=True)
class _Reading:
    trees: Mapping[int, Tree | None]  # by the keeper's id; None if the keeper has ended
    network: Network
    gpu_users: Collection[int]  # the processes that have a GPU open


class LocalMeter:
    """The `UsageMeter` for this node. Make only one call to `measure` at a time."""

    def __init__(self) -> None:
        # Each source has its own thread, so that a stuck driver does not hide the others.
        self._process_call = BoundedCall[_Reading](_TIMEOUT)
        self._gpu_call = BoundedCall[bool](_TIMEOUT)
        self._rdma_call = BoundedCall[dict[Path, int]](_TIMEOUT)
        self._last: _Reading | None = None
        self._last_ports: dict[Path, int] = {}
        self._resets = 0

    async def measure(self, keepers: Collection[int]) -> Usage | None:
        keepers, resets = tuple(keepers), self._resets
        gpu_users = self._last.gpu_users if self._last else ()
        reading, is_working, ports = await asyncio.gather(
            self._process_call.run(lambda: _read(keepers)),
            self._gpu_call.run(lambda: is_gpu_working(gpu_users)),
            self._rdma_call.run(rdma.read_ports),
        )
        # A late reading may be of other keepers.
        if reading is None or reading.trees.keys() != set(keepers) or resets != self._resets:
            return None
        received = rdma.received_between(self._last_ports, ports or {})
        self._last_ports |= ports or {}
        return Usage(self._advance_to(reading), bool(is_working), received)

    def reset(self) -> None:
        self._last, self._last_ports = None, {}
        self._resets += 1
        for call in (self._process_call, self._gpu_call, self._rdma_call):
            call.discard()

    def _advance_to(self, reading: _Reading) -> dict[int, ProcessUsage]:
        """Return the use since the last reading, and remember this one."""
        last = self._last or reading
        traffic = Traffic(last.network, reading.network)
        trees, usage = dict(reading.trees), {}
        for keeper, tree in reading.trees.items():
            usage[keeper] = _state_of(tree) if tree else ProcessUsage()
            if tree and self._last and (before := last.trees.get(keeper)):
                tree = trees[keeper] = accounting.with_last_known_io(before, tree)
                usage[keeper] = replace(
                    usage[keeper],
                    cpu=accounting.cpu_used(before, tree),
                    cpu_by_process=accounting.cpu_by_process(before, tree),
                    disk=accounting.disk_used(before, tree),
                    waits_for_disk=any("D" in each.states for each in tree.descendants),
                    network=traffic.of_tree([each.pid for each in tree.descendants]),
                )
        self._last = replace(reading, trees=trees)
        return usage


def _state_of(tree: Tree) -> ProcessUsage:
    return ProcessUsage(
        stopped=tuple(each.pid for each in tree.descendants if "T" in each.states),
        is_traced=any("t" in each.states for each in tree.descendants),
        worker=tree.worker,
        is_keeper_stopped="T" in tree.keeper.states,
    )


def _read(keepers: Collection[int]) -> _Reading:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc belongs to another PID namespace")
    trees = {keeper: read_tree(keeper) for keeper in keepers}
    files = {
        process.pid: list(open_files(process.pid).values())
        for tree in filter(None, trees.values())
        for process in tree.descendants
        if process.states != {"Z"}
    }
    gpu_users = {pid for pid, paths in files.items() if any(map(GPU_DEVICE.fullmatch, paths))}
    return _Reading(trees, read_network(files), gpu_users)
