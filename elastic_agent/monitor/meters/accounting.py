"""Turns two readings of a process tree into the CPU time and the disk traffic between them.

When a process is reaped, the kernel adds its counters to its parent's. That is how a child that
lived only between two readings is seen. But what was already counted must then be subtracted.
"""

from collections.abc import Callable
from dataclasses import replace

from elastic_agent.monitor.meters.processes import Process, Tree


def cpu_used(before: Tree, after: Tree) -> float:
    old, new = _by_identity(before), _by_identity(after)
    own = sum(cpu_by_process(before, after).values())
    reaped = sum(each.reaped_cpu for each in new.values())
    reaped -= sum(each.reaped_cpu for each in old.values())
    reaped -= sum(old[key].own_cpu for key in old.keys() - new.keys())
    # The children of a parent that ignores SIGCHLD vanish with their counters.
    return own + max(0.0, reaped)


def cpu_by_process(before: Tree, after: Tree) -> dict[int, float]:
    old = _by_identity(before)
    return {one.pid: _own_work(old.get((one.pid, one.started)), one) for one in after.descendants}


def disk_used(before: Tree, after: Tree) -> int:
    """Each counter misses some kinds of I/O, and they overlap, so take the largest."""

    def growth(counter: Callable[[Process], int]) -> int:
        return sum(map(counter, _members(after))) - sum(map(counter, _members(before)))

    transferred = growth(lambda process: process.transferred)
    stored = growth(lambda process: process.stored)
    paged_in = growth(lambda process: process.paged_in)
    return max(0, transferred, stored, paged_in)


def with_last_known_io(before: Tree, after: Tree) -> Tree:
    """Fill in the I/O counters that have become unreadable, as a zombie's are to all but root."""
    old = _by_identity(before)
    descendants = []
    for process in after.descendants:
        if not process.transferred and (known := old.get((process.pid, process.started))):
            process = replace(process, transferred=known.transferred, stored=known.stored)
        descendants.append(process)
    return Tree(after.keeper, descendants)


def _own_work(before: Process | None, after: Process) -> float:
    used = after.own_cpu - sum(after.polling_cpu.values())
    if before:
        used -= before.own_cpu
        used += sum(before.polling_cpu.get(thread, 0.0) for thread in after.polling_cpu)
    return max(0.0, used)


def _members(tree: Tree) -> list[Process]:
    """Include the keeper, which inherits the counters of the orphans that it reaps."""
    return [tree.keeper, *tree.descendants]


def _by_identity(tree: Tree) -> dict[tuple[int, int], Process]:
    return {(process.pid, process.started): process for process in _members(tree)}
