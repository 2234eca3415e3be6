"""Marks a folder as in use by one job, with a claim file that is rewritten every second.

File locks would not do: many network file systems lack them, and a claim must last while a job has
no workers. No clocks are compared: a claim has lapsed once its file is seen not to change.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
from concurrent import futures
from pathlib import Path
from typing import Any

from elastic_agent.runtime.checkpoints.access import names_in
from elastic_agent.runtime.threads import done, in_thread

RENEW_EVERY = 1.0
LAPSES_AFTER = 10.0
_LOOK_EVERY = 0.1


class Claim:
    def __init__(self, prefix: str, owner: str, role: str) -> None:
        """All claims on one folder have paths that begin with `prefix`.

        Claims of the same `owner` differ in their `role`, and do not exclude each other.
        """
        self._prefix, self._owner = prefix, owner
        self._path = Path(f"{prefix}{owner}_{role}")
        self._renewals = itertools.count()
        self._is_held, self._is_released = False, threading.Event()
        self._renewing: futures.Future[None] = done()

    def acquire(self) -> str:
        """Take the claim and return "", or return who has it. If two ask at once, one wins.

        This raises `OSError` if the other claims cannot be read, and may then be called again.
        """
        if self._is_held:
            return ""
        self._write()
        first_seen: dict[Path, tuple[float, str]] = {}
        while rivals := self._rivals(first_seen):
            for path, (record, is_alive) in rivals.items():
                if is_alive and (record["is_held"] or path < self._path):
                    self._remove(self._path)
                    return f"process {record['pid']} on {record['host']}"
            time.sleep(_LOOK_EVERY)
            self._write()
        self.hold()
        return ""

    def hold(self) -> None:
        """Hold the claim without looking for rivals, until `release` or the process's end."""
        self._is_held = True
        self._renewing = in_thread(self._renew)

    def release(self) -> None:
        """Give up the claim. A file system that stalls is waited for only briefly."""
        self._is_released.set()
        futures.wait([self._renewing], RENEW_EVERY)

    def _renew(self) -> None:
        self._write()
        while not self._is_released.wait(RENEW_EVERY):
            self._write()
        self._remove(self._path)

    def _write(self) -> None:
        record = {
            "owner": self._owner,
            "is_held": self._is_held,
            "renewal": next(self._renewals),
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": _start_of(os.getpid()),
        }
        with contextlib.suppress(OSError):  # A job that cannot write here can do no harm here.
            self._path.write_text(json.dumps(record))

    def _rivals(self, first_seen: dict[Path, tuple[float, str]]) -> dict[Path, tuple[Any, bool]]:
        """Return other owners' unlapsed claims, each with whether it is known to be alive."""
        folder, start = os.path.split(self._prefix)
        rivals = {}
        for path in (Path(folder, name) for name in names_in(folder) if name.startswith(start)):
            if path.name.startswith(f"{start}{self._owner}_"):
                continue
            record = text = None
            # The claim may be gone, another user's, half written or cut short.
            with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
                record = json.loads(text := path.read_text())
            since, first_text = first_seen.setdefault(path, (time.monotonic(), text or ""))
            if record and record["machine"] == _machine():
                is_alive = _start_of(record["pid"]) == record["started"]
                has_lapsed = not is_alive
            else:
                is_alive = bool(record) and text != first_text
                has_lapsed = not is_alive and time.monotonic() - since > LAPSES_AFTER
            if has_lapsed:
                self._remove(path)
            else:
                rivals[path] = record, is_alive
        return rivals

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()


def _machine() -> str:
    """Return an id that two processes share only if they can look each other up by pid."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return os.urandom(8).hex()


def _start_of(pid: int) -> str:
    """Return when a process has started, in clock ticks, or "" if it has ended."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return "" if state == "Z" else fields[18]
    return ""
