"""The file to which `@record` writes a worker's traceback. It may hold anything."""

import json
import os
import stat
from contextlib import suppress

from elastic_agent.process.streams import TAIL_BYTES
from rendezvous.util.text import shortened

_LARGEST = 4 << 20


class ErrorFile:
    """Make it before the worker starts. Both that and `read` block."""

    def __init__(self, path: str | None) -> None:
        self.path = None if path in ("", os.devnull) else path
        # A custom LogsSpecs may name the same file in every round.
        self._stale = self._written_at()

    def read(self) -> str:
        """The two ends of the traceback, or "" if this worker has left none that can be read."""
        if self.path is None or self._written_at() in (None, self._stale):
            return ""
        try:
            with open(self.path, "rb") as file:
                record = json.loads(file.read(_LARGEST))
        except (OSError, ValueError, RecursionError):
            return ""
        match record:
            case (
                {"message": {"extraInfo": {"py_callstack": str(text)}}}
                | {"message": {"message": str(text)}}
                | {"message": str(text)}
            ):
                return shortened(text.encode(errors="replace").decode(), TAIL_BYTES)
        return ""

    def _written_at(self) -> int | None:
        with suppress(OSError):
            if self.path and stat.S_ISREG((status := os.stat(self.path)).st_mode):
                return status.st_mtime_ns
        return None
