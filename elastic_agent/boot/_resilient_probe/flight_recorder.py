"""Reads torch's flight recorders: gloo's, and that of the original NCCL backend."""

from __future__ import annotations

import json

from .pending import Pending

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DUMP_FUNCTIONS = {"host": "_dump_fr_trace_json", "device": "_dump_nccl_trace_json"}


class FlightRecorders:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._ended_groups: set[tuple[str, int]] = set()  # by recorder and id

    def ignore_earlier_groups(self) -> None:
        """Call this while no group exists, since an aborted group's collectives stay pending."""
        for where, dump in self._dumps(entries=False).items():
            self._ended_groups |= {(where, int(pg_id)) for pg_id in dump.get("pg_status", {})}

    def statuses(self) -> tuple[list[tuple[int, int]], str | None]:
        """Return, for each group, how many collectives were enqueued and how many have ended.

        Also returns where a collective is running: "host", "device" or None. With NCCL the CPU runs
        ahead, so some collective is always enqueued. It counts as running only once NCCL's watchdog
        has seen the GPU start it.
        """
        found, under_way = [], None
        for where, dump in self._dumps(entries=False).items():
            for pg_id, status in dump.get("pg_status", {}).items():
                # -1 means none, and some releases give the first collective the number 0.
                enqueued, started, completed = (
                    int(status[f"last_{stage}_collective"]) + 1
                    for stage in ("enqueued", "started", "completed")
                )
                if (where, int(pg_id)) in self._ended_groups:
                    started = completed = enqueued
                found.append((enqueued, completed))
                if (started if where == "device" else enqueued) > completed:
                    under_way = where
        return found, under_way

    def pending_timeouts(self) -> list[float]:
        """Return the timeout of each collective that is under way. This takes milliseconds."""
        return [
            entry["timeout_ms"] / 1000
            for where, dump in self._dumps(entries=True).items()
            for entry in self._live_entries(where, dump)
            if not entry["retired"] and entry["state"] != "completed"
        ]

    def pending_on_host(self) -> list[Pending]:
        """Return gloo's collectives that have not ended, the oldest first."""
        dump = getattr(self._c10d.torch._C._distributed_c10d, _DUMP_FUNCTIONS["host"], None)
        entries = self._live_entries("host", json.loads(dump(True, True))) if dump else []
        return [
            Pending(entry["process_group"][0], entry["collective_seq_id"], True)
            for entry in entries
            if not (entry["retired"] or entry["is_p2p"] or entry["state"] == "completed")
        ]

    def pending_on_device(self) -> list[Pending]:
        """Return NCCL's collectives that have not ended, the oldest first. This is slow."""
        dump = getattr(self._c10d.torch._C._distributed_c10d, _DUMP_FUNCTIONS["device"], None)
        entries = self._live_entries("device", json.loads(dump(True, False))) if dump else []
        # Without TORCH_NCCL_ENABLE_TIMING no start is recorded, so any of them may have started.
        sees_starts = any(entry["time_discovered_started_ns"] for entry in entries)

        found = []
        has_later_end: set[int] = set()
        has_later_collective: set[int] = set()
        for entry in reversed(entries):
            if entry["state"] == "completed":
                has_later_end.add(entry["pg_id"])
                if entry["retired"] and not entry["is_p2p"]:
                    has_later_collective.add(entry["pg_id"])
            # A group's collectives end in order. One that the backend has refused keeps its entry,
            # which then shows the state of whichever collective reuses its CUDA events.
            elif entry["pg_id"] in has_later_collective and not entry["is_p2p"]:
                continue
            # The parts of a coalesced collective stay "scheduled" for ever. Only the whole ends.
            elif entry["state"] == "started" or entry["pg_id"] not in has_later_end:
                number = None if entry["is_p2p"] else entry["collective_seq_id"]
                has_started = entry["state"] == "started" if sees_starts else None
                found.append(Pending(entry["process_group"][0], number, has_started))
        return found[::-1]

    def _live_entries(self, where: str, dump: dict[str, Any]) -> list[dict[str, Any]]:
        entries = dump.get("entries", ())
        return [entry for entry in entries if (where, entry["pg_id"]) not in self._ended_groups]

    def _dumps(self, *, entries: bool) -> dict[str, dict[str, Any]]:
        """Read each recorder that this torch has, without the entries that have ended."""
        native = self._c10d.torch._C._distributed_c10d
        return {
            where: json.loads(getattr(native, name)(entries, True))
            for where, name in _DUMP_FUNCTIONS.items()
            if hasattr(native, name)
        }
