"""Passes the kept code to the workers through two in-memory files, which they open in /proc.

One file holds the kept copies, and an index for each round. In the other, workers note the modules
that they use and the files that they write. Both are append-only, so a worker that survives a round
keeps its view. The workers' side is `boot/_resilient_code`.
"""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from elastic_agent.boot._resilient_code.kept import VARIABLE


class Exchange:
    def __init__(self) -> None:
        self._copies, self._notes = os.memfd_create("code"), os.memfd_create("notes")
        fcntl.fcntl(self._notes, fcntl.F_SETFL, os.O_APPEND)
        self._extents: dict[bytes, tuple[int, int]] = {}  # the offset and length of each content
        self._size = self._notes_read = 0

    def show(self, contents: Mapping[str, bytes], **details: Any) -> dict[str, str]:
        """Store `contents` by real path, and return the variable that points workers to them."""
        extents = {path: self._store(content) for path, content in contents.items()}
        offset, length = self._store(json.dumps({"files": extents, **details}).encode())
        folder = f"/proc/{os.readlink('/proc/self')}/fd"  # /proc may be of another PID namespace.
        return {VARIABLE: f"{folder}/{self._copies} {folder}/{self._notes} {offset} {length}"}

    def tell_written(self, paths: Iterable[str]) -> None:
        for path in paths:
            os.write(self._notes, f"{json.dumps(['wrote', path, None])}\n".encode())

    def new_notes(self) -> Iterator[tuple[str, str, bytes | None]]:
        """Yield each unread note: "used" or "wrote", a path, and any content to keep."""
        size = os.fstat(self._notes).st_size
        unread = os.pread(self._notes, size - self._notes_read, self._notes_read)
        *lines, unfinished = unread.split(b"\n")
        self._notes_read += len(unread) - len(unfinished)
        for line in lines:
            with suppress(ValueError):
                match json.loads(line):
                    case [str(what), str(path), str() | None as text] if path.isprintable():
                        yield what, path, None if text is None else text.encode("latin-1")

    def close(self) -> None:
        os.close(self._copies)
        os.close(self._notes)

    def _store(self, content: bytes) -> tuple[int, int]:
        if content not in self._extents:
            os.pwrite(self._copies, content, self._size)
            self._extents[content] = self._size, len(content)
            self._size += len(content)
        return self._extents[content]
