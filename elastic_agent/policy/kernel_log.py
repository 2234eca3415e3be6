"""The NVIDIA driver's Xid reports in the kernel log, where this process may read it."""

import os
import threading

_MAX_LINES = 64
_MAX_READS = 10_000  # in one call, as a kernel that floods its log must not hold up a restart
_RECORD_SIZE = 8192  # /dev/kmsg refuses a read that is smaller than its next record


class KernelLog:
    """Never blocks or raises, and may be used from any thread."""

    def __init__(self, path: str = "/dev/kmsg") -> None:
        self._lock = threading.Lock()
        self._lines: list[str] = []
        self._partial = b""
        self._fd: int | None
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            self._fd = None
        self.mark()

    def mark(self) -> None:
        """Forget all that has been logged so far. Call it when a round starts."""
        with self._lock:
            self._lines.clear()
            self._partial = b""
            if self._fd is not None:
                try:
                    os.lseek(self._fd, 0, os.SEEK_END)
                except OSError:
                    self._close()  # Old reports could not be told from new ones.

    def lines(self) -> list[str]:
        """The Xid lines since the mark, without repeats. Reading them does not use them up."""
        with self._lock:
            for _ in range(_MAX_READS):
                if not self._read():
                    break
            return list(self._lines)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _read(self) -> bool:
        """Take in one record, and return whether there may be more."""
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
        # One bad kernel launch logs the same harmless Xid hundreds of times.
        device_and_number = marker + report.partition(",")[0] + ","
        is_new = not any(line.startswith(device_and_number) for line in self._lines)
        if marker and is_new and len(self._lines) < _MAX_LINES:
            self._lines.append(marker + report)
