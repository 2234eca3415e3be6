"""Backs memory with huge pages, where the kernel can.

With small pages, a process takes 0.1 s per GB to map the memory, and as long again to exit. Every
restart would wait for both.
"""

import ctypes
import mmap
import os

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Linux 6.1 and later. It needs no change to the system's settings.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate(fd: int, start: int, end: int) -> None:
    """Allocate the pages for a range of the file."""
    for offset in range(start, end, _HUGE_PAGE):
        os.posix_fallocate(fd, offset, 1)  # The kernel collapses only ranges that have a page.
    memory = _map(fd, end, 0)
    start -= start % _HUGE_PAGE
    collapse(_address_of(memory) + start, end - start)
    os.posix_fallocate(fd, 0, end)  # Small pages fill in wherever that has failed.


def prepare(address: int, size: int) -> None:
    """Give huge pages to new private memory, whose content does not matter yet."""
    if size >= 2 * _HUGE_PAGE:
        for offset in (*range(0, size, _HUGE_PAGE), size - 1):
            ctypes.memset(address + offset, 0, 1)
        start = address - address % _HUGE_PAGE  # A huge page may be shared with a neighbour.
        collapse(start, address - start + size + -(address + size) % _HUGE_PAGE)


def collapse(address: int, size: int) -> None:
    """Move memory that is in use to huge pages, where the kernel can. Its content stays."""
    _libc.madvise(address, size, _MADV_COLLAPSE)


def mapped(fd: int, size: int) -> memoryview:
    """Map the file with all its pages at once, which is three times as fast as page faults."""
    return _map(fd, size, mmap.MAP_POPULATE)


def _map(fd: int, size: int, flags: int) -> memoryview:
    """Map the file at an address aligned to a huge page, which Python's `mmap` cannot do.

    The file is mapped over part of a larger area, and is unmapped when Python unmaps that area.
    """
    area = memoryview(mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE))
    memory = area[-_address_of(area) % _HUGE_PAGE :][:size]
    address, access = _address_of(memory), mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED | flags, fd, 0) != address:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return memory


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
