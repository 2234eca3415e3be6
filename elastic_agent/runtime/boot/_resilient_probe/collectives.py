"""Reads the state of this worker's collectives, from the probe's thread.

It uses torch's private names: the table of process groups, and the flight recorder. Each function
is given the module `torch.distributed.distributed_c10d`, which the probe must not import itself.
"""

from __future__ import annotations

import json
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def sequence_numbers(c10d: Any) -> dict[str, int]:
    """How many collectives the script has asked for, by the name of the group."""
    counts = {}
    for group, name in list(c10d._world.pg_names.items()):
        counts[name] = 0
        with suppress(RuntimeError):  # Not every backend counts.
            counts[name] = group._get_sequence_number_for_group()
    return counts


def statuses(c10d: Any) -> tuple[list[tuple[int, int]], str | None]:
    """The number of the last collective that was enqueued, and of the last that ended, by group.

    Also returns where one is under way, if one is: on the "host" or on a "device". With NCCL the
    CPU runs ahead, so some collective is always enqueued. What counts there is that the GPU has
    started one, as NCCL's watchdog last saw it.
    """
    found, pending = [], None
    for where, dump in _dumps(c10d, entries=False).items():
        for status in dump.get("pg_status", {}).values():
            enqueued, started, completed = (
                int(status[f"last_{stage}_collective"])
                for stage in ("enqueued", "started", "completed")
            )
            found.append((enqueued, completed))
            if (started if where == "device" else enqueued) > completed:
                pending = where
    return found, pending


def pending_timeouts(c10d: Any) -> list[float]:
    """The timeout of each collective that is under way. This takes milliseconds."""
    return [
        entry["timeout_ms"] / 1000
        for dump in _dumps(c10d, entries=True).values()
        for entry in dump.get("entries", ())
        if not entry["retired"] and entry["state"] != "completed"
    ]


def nccl_failure(c10d: Any) -> str | None:
    """Whether NCCL's watchdog has given a collective up: "timeout", "error" or None.

    With its error handling off, the watchdog then counts the collective as ended, although the
    device still waits in it. So this is the only sign that is left.
    """
    backends = (backend for backend in _nccl_backends(c10d) if hasattr(backend, "get_error"))
    errors = {backend.get_error().name for backend in backends} - {"SUCCESS"}
    return None if not errors else "timeout" if errors == {"TIMEOUT"} else "error"


def device_position(c10d: Any) -> tuple[dict[str, int], bool]:
    """How far the GPU has come, which may be many steps behind the script. This is slow.

    Returns the number of collectives that it has entered, for each group in which some have not
    ended, and whether it is stuck: it has such collectives, and has started none of them. A GPU
    that waits for its peers does so inside a collective.
    """
    # A survivor still has the entries of earlier rounds, whose groups had the same names.
    live = {backend.uid for backend in _nccl_backends(c10d)}
    if not live:
        return {}, False
    dump = json.loads(c10d.torch._C._distributed_c10d._dump_nccl_trace_json(True, False))
    entries = [entry for entry in dump.get("entries", ()) if entry["pg_id"] in live]
    # Without TORCH_NCCL_ENABLE_TIMING no start is recorded, so any of them may have started.
    sees_starts = any(entry["time_discovered_started_ns"] for entry in entries)

    entered: dict[str, int] = {}
    has_started = []
    has_later_end: set[int] = set()
    for entry in reversed(entries):
        if entry["state"] == "completed":
            has_later_end.add(entry["pg_id"])
        # The parts of a coalesced collective stay "scheduled" for ever. Only the whole one ends.
        elif entry["state"] == "started" or entry["pg_id"] not in has_later_end:
            has_started.append(entry["state"] == "started" or not sees_starts)
            if not entry["is_p2p"]:
                number = entry["collective_seq_id"]
                entered[entry["process_group"][0]] = number if has_started[-1] else number - 1
    return entered, bool(has_started) and not any(has_started)


def _nccl_backends(c10d: Any) -> Iterator[Any]:
    if not c10d.is_nccl_available():
        return
    for group in list(c10d._world.pg_names):
        with suppress(RuntimeError):  # It has no backend for GPUs.
            backend = group._get_backend(c10d.torch.device("cuda"))
            if isinstance(backend, c10d.ProcessGroupNCCL):
                yield backend


def _dumps(c10d: Any, *, entries: bool) -> dict[str, dict[str, Any]]:
    """Read gloo's flight recorder and NCCL's, without the entries that have ended."""
    native = c10d.torch._C._distributed_c10d
    names = {"host": "_dump_fr_trace_json", "device": "_dump_nccl_trace_json"}
    return {
        where: json.loads(getattr(native, name)(entries, True))
        for where, name in names.items()
        if hasattr(native, name)
    }
