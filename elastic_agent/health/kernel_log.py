"""Reads the NVIDIA driver's Xid reports from the kernel log, if this process is allowed to."""

import contextlib
import os
import re
import threading
from collections.abc import Iterable

from elastic_agent.diagnosis.signatures import find_xid

PATH = "/dev/kmsg"

_MAX_LINES = 64
_MAX_READS = 10_000  # in one call, as a kernel that floods its log must not hold up a restart
_RECORD_SIZE = 8192  # /dev/kmsg refuses a read that is smaller than its next record
_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]{2}):([0-9a-f]{2})", re.IGNORECASE)


class KernelLog:
    """A reader of the kernel log. No method blocks or raises, and any thread may call them."""

    def __init__(self, path: str | None = None) -> None:
        self._lock = threading.RLock()
        self._lines: dict[tuple[str, bool], str] = {}  # the first line for each GPU and Xid
        self._partial = b""
        self._gpus: set[tuple[int, ...] | None] = set()
        self._fd: int | None = None
        with contextlib.suppress(OSError):
            self._fd = os.open(path or PATH, os.O_RDONLY | os.O_NONBLOCK)
        self.mark()

    @property
    def is_readable(self) -> bool:
        return self._fd is not None

    def limit_to(self, addresses: Iterable[str]) -> None:
        """Ignore all GPUs but those at these PCI addresses. With no addresses, ignore none.

        The kernel log covers the whole node, so it has the faults of other jobs' GPUs too.
        """
        with self._lock:
            self._gpus = set(map(_parse_address, addresses))
            self._lines = {key: line for key, line in self._lines.items() if self._is_ours(line)}

    def mark(self) -> None:
        """Forget all that has been logged so far. Call it when a round starts."""
        with self._lock:
            self._lines.clear()
            self._partial = b""
            if self._fd is not None:
                try:
                    os.lseek(self._fd, 0, os.SEEK_END)
                except OSError:
                    self.close()  # Old reports could not be told from new ones.

    def lines(self) -> list[str]:
        """Return the Xid lines since `mark`, without repeats. A later call returns them again."""
        with self._lock:
            for _ in range(_MAX_READS):
                if not self._read():
                    break
            return list(self._lines.values())

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None

    def _read(self) -> bool:
        """Read one record, and return whether there may be more."""
        if self._fd is None:
            return False
        try:
            data = os.read(self._fd, _RECORD_SIZE)
        except BrokenPipeError:
            return True  # The kernel overwrote records that we had not read.
        except OSError:
            return False
        *records, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-_RECORD_SIZE:]
        for record in records:
            self._keep(record.decode(errors="replace"))
        return bool(data)

    def _keep(self, record: str) -> None:
        _, marker, report = record.partition("NVRM: Xid")
        line = marker + report
        if not (marker and self._is_ours(line)):
            return
        # Keep one line for each GPU and Xid, as one bad kernel launch logs the same Xid hundreds of
        # times. A harmless Xid can recur as fatal, so the two are kept apart.
        device_and_number, is_fatal = line.partition(",")[0], find_xid([line]) is not None
        if len(self._lines) < _MAX_LINES:
            self._lines.setdefault((device_and_number, is_fatal), line)

    def _is_ours(self, line: str) -> bool:
        gpu = _parse_address(line.partition(")")[0])
        return not (gpu and self._gpus) or gpu in self._gpus


def _parse_address(address: str) -> tuple[int, ...] | None:
    """Parse a PCI address into domain, bus and device. CUDA and the kernel pad it differently."""
    match = _ADDRESS.search(address)
    return tuple(int(part, 16) for part in match.groups()) if match else None
