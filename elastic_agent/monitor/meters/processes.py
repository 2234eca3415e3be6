"""Reads the state and the counters of a keeper and its descendants. Every function here blocks."""

import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from elastic_agent.process.inspection import listing, pids_below, read_or_empty

# Each gloo group has a thread that wakes 100 times a second, so that 16 idle groups use 2% of a
# core. Its real work shows as network traffic. NCCL's watchdog wakes only a tenth as often.
_POLLING_THREAD = b"(gloo_tcp_loop)"
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_ATTEMPTS = 3

# Fields of /proc/PID/stat, counted from the one after the command's name.
_PARENT, _SESSION, _STARTED = 1, 3, 19
_MAJOR_FAULTS, _OWN_TICKS, _REAPED_TICKS = slice(9, 11), slice(11, 13), slice(13, 15)


@dataclass(frozen=True)
class Process:
    pid: int
    started: int  # in clock ticks since boot, which tells apart two processes with the same id
    parent: int
    session: int
    states: frozenset[str]  # of its threads, in the letters that `ps` uses
    own_cpu: float  # seconds
    reaped_cpu: float  # the seconds of the children that it has waited for
    polling_cpu: Mapping[str, float]  # the part of `own_cpu` that is not work, by thread
    # These three count bytes, also of reaped children. The first two are 0 if they are unreadable.
    transferred: int  # by `read` and `write` on any descriptor, but not by `send` and `recv`
    stored: int  # to and from storage, also through `mmap` and asynchronous I/O
    paged_in: int  # by page faults, which not every network file system counts in `stored`


@dataclass(frozen=True)
class Tree:
    keeper: Process
    descendants: list[Process]  # parents before their children

    @property
    def worker(self) -> int | None:
        """The keeper starts the worker in a new session, and can adopt only younger processes."""
        children = (each for each in self.descendants if each.parent == self.keeper.pid)
        oldest = min(children, key=lambda child: child.started, default=None)
        if oldest and oldest.session == oldest.pid and oldest.states != {"Z"}:
            return oldest.pid
        return None


def read_tree(keeper: int) -> Tree | None:
    """Return None if the keeper has ended."""
    pids = pids_below(keeper)
    # Start again if the tree has changed meanwhile. A child that is reaped just after its parent
    # was read is counted in neither, and its whole life would look like new work the next time.
    for _ in range(_ATTEMPTS):
        root, *descendants = map(_read_process, [keeper, *pids])
        listed, pids = pids, pids_below(keeper)
        if set(pids) == set(listed):
            break
    return Tree(root, list(filter(None, descendants))) if root else None


def _read_process(pid: int) -> Process | None:
    fields = read_or_empty(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    io = dict(re.findall(rb"(\w+): ([0-9]+)", read_or_empty(f"/proc/{pid}/io")))
    states, polling_cpu = {fields[0].decode()}, {}
    for thread in listing(f"/proc/{pid}/task"):
        stat = read_or_empty(f"{thread}/stat")
        states.update(stat.rpartition(b") ")[2][:1].decode())
        # Unlike `stat`, which counts in ticks, `schedstat` is exact enough to be subtracted.
        if _POLLING_THREAD in stat and (times := read_or_empty(f"{thread}/schedstat").split()):
            polling_cpu[thread] = int(times[0]) / 1e9
    return Process(
        pid=pid,
        started=int(fields[_STARTED]),
        parent=int(fields[_PARENT]),
        session=int(fields[_SESSION]),
        states=frozenset(states),
        own_cpu=sum(map(int, fields[_OWN_TICKS])) / _TICKS_PER_SECOND,
        reaped_cpu=sum(map(int, fields[_REAPED_TICKS])) / _TICKS_PER_SECOND,
        polling_cpu=polling_cpu,
        transferred=int(io.get(b"rchar", 0)) + int(io.get(b"wchar", 0)),
        stored=int(io.get(b"read_bytes", 0)) + int(io.get(b"write_bytes", 0)),
        paged_in=sum(map(int, fields[_MAJOR_FAULTS])) * mmap.PAGESIZE,
    )
