"""Pure: groups the ranks that are at the same place, as the JSON of `resilient stacks`.

Only the main thread decides a rank's group. Helper threads come and go, and rank 0 often has more
of them, so they would split the ranks for no reason. Each is listed with the ranks that have it.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from elastic_agent.queries.frames import Frame, Stack, parse_threads
from elastic_agent.queries.messages import RankReply, WorkerState
from rendezvous.util.text import printable

_WITHOUT_A_STACK: dict[WorkerState, str] = {
    "running": "runs no Python code in its main thread",
    "silent": "does not answer, even to a signal, so it may be stuck in the kernel or a driver",
    "stopped": "is stopped by a signal or a debugger",
    "no_probe": "has no probe: it is not Python, is still starting, or cannot reach its agent",
    "not_started": "has not been started",
}


def group_ranks(replies: Iterable[RankReply], nodes: Mapping[int, str]) -> list[dict[str, Any]]:
    """Return the smallest group first. `nodes` has each rank's node."""
    parse = functools.cache(parse_threads)
    groups: dict[tuple[WorkerState, str, Stack], dict[int, list[Stack]]] = defaultdict(dict)
    for reply in sorted(replies, key=lambda one: one.rank):
        main, others = parse(reply.stack)
        groups[reply.state, printable(reply.ended), main][reply.rank] = others
    return [
        {
            **ranks_json(list(others)),
            "nodes": list(dict.fromkeys(nodes[rank] for rank in others)),
            "state": state,
            "summary": ended or _summary(state, main),
            "frames": list(map(_frame_json, main)),
            "other_threads": _other_threads(others),
        }
        for (state, ended, main), others in sorted(groups.items(), key=lambda item: len(item[1]))
    ]


def ranks_json(ranks: Sequence[int]) -> dict[str, Any]:
    """Return sorted ranks as a list, and as ranges such as "0-16, 18-4095"."""
    ranges = []
    for _, run in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return {"ranks": list(ranks), "ranges": ", ".join(ranges)}


def _summary(state: WorkerState, main: Stack) -> str:
    if not main:
        return _WITHOUT_A_STACK.get(state, state)
    frame = main[-1]
    place = f"in {frame.function} ({frame.path.rpartition('/')[2]}:{frame.line})"
    return f"holds the GIL, {place}" if state == "silent" else place


def _other_threads(by_rank: Mapping[int, list[Stack]]) -> list[dict[str, Any]]:
    ranks_with: dict[Stack, list[int]] = defaultdict(list)
    for rank, stacks in by_rank.items():
        for stack in dict.fromkeys(stacks):
            ranks_with[stack].append(rank)
    return [
        {**ranks_json(ranks), "frames": list(map(_frame_json, stack))}
        for stack, ranks in sorted(ranks_with.items(), key=lambda item: len(item[1]))
    ]


def _frame_json(frame: Frame) -> dict[str, Any]:
    return {
        "file": frame.path,
        "line": frame.line,
        "function": frame.function,
        "code": frame.code,
        "repeats": frame.repeats,
    }
