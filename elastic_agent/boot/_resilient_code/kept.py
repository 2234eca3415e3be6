"""A worker's view of the agent's copies of the user's files, and its notes back to the agent."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from io import FileIO

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "TORCHRUN_RESILIENT_CODE"
LARGEST_FILE = 4 << 20
# The seconds within which a worker hears that a worker on another node has written a file.
PEER_WRITE_WAIT = 3.0

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INSTALLED = tuple(os.path.join(path, "") for path in (os.path.dirname(os.__file__), _OURS))
_WRITING = os.O_WRONLY | os.O_RDWR
# The audit events that can change a file, and how many of their first arguments are paths.
_CHANGES = {"open": 1, "os.remove": 1, "os.truncate": 1, "os.rename": 2}


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_INSTALLED)


def on_disk(path: str) -> bytes | None:
    """Read the real file, or return None. This avoids `open`, which may serve the kept copy."""
    with suppress(OSError), FileIO(path) as file:
        return file.read(LARGEST_FILE + 1)
    return None


def stamp(path: str) -> str:
    """Return text that changes whenever the file at `path` does, or "" if it is not readable."""
    with suppress(OSError), FileIO(path) as file:  # NFS may answer a bare `stat` from its cache.
        status = os.fstat(file.fileno())
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def changed_at(path: str) -> float:
    with suppress(OSError):
        return os.stat(path).st_ctime
    return 0.0


class KeptFiles:
    def __init__(self, where: str) -> None:
        self._copies, self._notes, offset, length = where.split()
        index = json.loads(self._read(int(offset), int(length)))
        self._extents: dict[str, list[int]] = index["files"]  # by real path
        self._read_at, self._has_peers = index["read_at"], index["has_peers"]
        self.configuration = set(index["configuration"])
        self.edited = set(index["edited"])  # the files that were edited before the round began
        self.unedited = set(index["unedited"])  # the `stamp` of every other file
        self.is_first_round: bool = index["is_first_round"]  # of this version of the code
        self._names = {os.path.basename(path) for path in self._extents} | set(index["names"])
        self._seen_changed_at = dict.fromkeys(self.edited, time.time())
        self._written: set[str] = set()
        self._opened: set[str] = set()

    def path_of(self, file: object) -> str | None:
        """Return the real path of `file` if it is kept. Most other files cost no disk access."""
        if not isinstance(file, (str, bytes, os.PathLike)):
            return None
        if os.path.basename(name := os.fsdecode(file)) not in self._names:
            return None
        return path if (path := os.path.realpath(name)) in self._extents else None

    def original(self, path: str) -> bytes | None:
        """Return the kept copy of a file if it has changed, unless the job itself changed it."""
        try:
            kept = self._read(*self._extents[path])
        except OSError:  # The agent has exited, and this process has outlived it.
            return None
        if on_disk(path) == kept or self._is_written(path) or self._is_written_by_peer(path):
            return None
        return kept

    def note_use(self, file: str, *, can_be_kept: bool) -> None:
        """Report code that the agent's scan missed, unless the file is newer than that scan."""
        if is_installed(file) or not 0 < changed_at(file) < self._read_at:
            return
        content = on_disk(file) if can_be_kept else None
        if content is None or len(content) > LARGEST_FILE:
            self._note("used", file)
        else:
            self._note("used", file, content.decode("latin-1"))

    def audit(self, event: str, arguments: Any) -> None:
        """Note writes to kept files. Every audit event comes here, so keep the first test cheap."""
        if event not in _CHANGES:
            return
        with suppress(Exception):  # An error here would be raised in the script's own call.
            for path in filter(None, map(self.path_of, arguments[: _CHANGES[event]])):
                if event != "open" or arguments[2] & _WRITING:
                    self._note_written(path)
                elif self.is_first_round and path in self.configuration - self._opened:
                    self._compare_at_first_use(path)

    def _compare_at_first_use(self, path: str) -> None:
        """Count a change before the first read as the job's own: a wrapper may write the file."""
        self._opened.add(path)
        if on_disk(path) != self._read(*self._extents[path]):
            self._note_written(path)

    def _is_written(self, path: str) -> bool:
        if path not in self._written:
            with open(os.open(self._notes, os.O_RDONLY), "rb") as notes:
                lines = [line for line in notes if line.startswith(b'["wrote"')]
            self._written |= {json.loads(line)[1] for line in lines if line.endswith(b"\n")}
        return path in self._written

    def _is_written_by_peer(self, path: str) -> bool:
        """Wait for a report that another node wrote the file, until the change is too old for one.

        Nodes start their workers at different moments, so a peer may have written the file before
        this worker began. The file server's clock may be ahead, which must not lengthen the wait.
        """
        if not self._has_peers:
            return False
        seen_at = self._seen_changed_at.setdefault(path, time.time())
        deadline = min(changed_at(path), seen_at) + PEER_WRITE_WAIT
        while time.time() < deadline:
            time.sleep(0.05)
            if self._is_written(path):
                return True
        return False

    def _note_written(self, path: str) -> None:
        if path not in self._written:
            self._written.add(path)
            self._note("wrote", path)

    def _note(self, what: str, path: str, content: str | None = None) -> None:
        with suppress(OSError), FileIO(self._notes, "a") as notes:
            notes.write(f"{json.dumps([what, os.path.abspath(path), content])}\n".encode())

    def _read(self, offset: int, length: int) -> bytes:
        """Reopen the file each time, because a script may close descriptors it does not own."""
        with FileIO(self._copies) as copies:
            return os.pread(copies.fileno(), length, offset)
