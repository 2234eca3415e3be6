"""Asks Linux which pages of this process have been written, by any means.

The kernel write-protects the pages, and itself lifts the protection of any page that is written.
So a write never waits or fails. This is `userfaultfd` in its asynchronous mode, which needs Linux
6.7 and no privilege. A container's seccomp profile may forbid it.
"""

import bisect
import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import struct
from collections.abc import Iterable, Sequence

from elastic_agent.runtime.snapshots import pages

# From linux/userfaultfd.h and linux/fs.h.
_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API, _FEATURE_WP_ASYNC = 1, 0xAA, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_REGISTER_MODE_WP = 2
_PAGEMAP_SCAN, _IS_WATCHED, _IS_WRITTEN = 0xC0606610, 1, 2
_SCAN = struct.Struct("12Q")  # struct pm_scan_arg
_MOST_REGIONS = 4096  # in one scan


class PageWatch:
    def __init__(self, spans: Iterable[range]) -> None:
        """`spans` are ranges of addresses. Only the pages that lie wholly in one are watched."""
        self._spans = sorted(filter(None, map(whole_pages_in, spans)), key=lambda s: s.start)
        # Neighbours are protected as one area, because a huge page may belong to both.
        self._areas: list[range] = []
        for span in self._spans:
            if self._areas and span.start <= self._areas[-1].stop + 2 * mmap.PAGESIZE:
                last = self._areas.pop()
                span = range(last.start, max(last.stop, span.stop))
            self._areas.append(span)

    def begin(self) -> bool:
        """Return False if the pages cannot be watched."""
        if (fd := _userfaultfd(os.getpid())) is None:
            return False
        try:
            for area in self._areas:
                request = struct.pack("4Q", area.start, len(area), _REGISTER_MODE_WP, 0)
                fcntl.ioctl(fd, _UFFDIO_REGISTER, request)
                _set_protection(fd, area, True)
        except OSError:
            self.end()
            return False
        return True

    def are_untouched(self) -> bool:
        """Whether every page is still mapped, and has not been written since `begin`."""
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            clean = [span for area in self._areas for span in _unwritten(pagemap.fileno(), area)]
        return all(_is_within(span, clean) for span in self._spans)

    def end(self) -> None:
        """Lift the protection, which would cost a fault for every page that is written later."""
        if (fd := _userfaultfd(os.getpid())) is not None:
            for area in self._areas:
                with contextlib.suppress(OSError):  # The memory has been freed.
                    _set_protection(fd, area, False)

    def use_huge_pages(self) -> None:
        """Protecting small pages takes a quarter as long as copying them.

        This is quick once it has succeeded. It skips pages that are protected at the moment.
        """
        for area in self._areas:
            pages.collapse(area.start, len(area))


def whole_pages_in(span: range) -> range:
    start = span.start + -span.start % mmap.PAGESIZE
    return range(start, max(start, span.stop - span.stop % mmap.PAGESIZE))


@functools.cache
def _userfaultfd(pid: int) -> int | None:
    """Return None if the kernel cannot watch pages. A forked process needs its own descriptor."""
    number = _SYS_USERFAULTFD.get(platform.machine())
    fd = -1 if number is None else ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
    if fd < 0:
        return None
    try:
        fcntl.ioctl(fd, _UFFDIO_API, struct.pack("3Q", _API, _FEATURE_WP_ASYNC, 0))
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            _unwritten(pagemap.fileno(), range(mmap.PAGESIZE, 2 * mmap.PAGESIZE))
    except OSError:
        os.close(fd)
        return None
    return fd


def _set_protection(fd: int, area: range, is_protected: bool) -> None:
    fcntl.ioctl(fd, _UFFDIO_WRITEPROTECT, struct.pack("3Q", area.start, len(area), is_protected))


def _unwritten(pagemap: int, area: range) -> list[range]:
    """Return the runs of pages that are still protected."""
    regions = (ctypes.c_uint64 * (3 * _MOST_REGIONS))()  # each has a start, an end and categories
    output = ctypes.addressof(regions), _MOST_REGIONS, 0
    categories = _IS_WRITTEN, _IS_WATCHED | _IS_WRITTEN, 0, _IS_WATCHED  # The first is inverted.
    request = _SCAN.pack(_SCAN.size, 0, area.start, area.stop, 0, *output, *categories)
    found = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, bytearray(request))
    return [range(regions[3 * index], regions[3 * index + 1]) for index in range(found)]


def _is_within(span: range, runs: Sequence[range]) -> bool:
    index = bisect.bisect_right(runs, span.start, key=lambda run: run.start)
    return index > 0 and span.stop <= runs[index - 1].stop
