"""Asks the kernel for the byte counts of TCP connections, as `ss -ti` does. See sock_diag(7)."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# From linux/netlink.h, linux/sock_diag.h, linux/inet_diag.h and linux/tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_DUMP = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_ERROR, _DONE = 2, 3
_INET_DIAG_INFO = 2
_SYN_SENT, _TIME_WAIT, _LISTEN = 2, 6, 10
_STATES = 0xFFF & ~(1 << _SYN_SENT | 1 << _TIME_WAIT | 1 << _LISTEN)  # those that can carry data

_MESSAGE = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length, type
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states
_SOCKET = struct.Struct("=44xQ16xI")  # inet_diag_msg: cookie, inode
_TCP_INFO = struct.Struct("=120xQQ")  # tcp_info: bytes_acked, bytes_received


class Connection(NamedTuple):
    inode: int  # as in /proc/PID/fd; 0 if no process holds it
    delivered: int  # the bytes received, plus those that the peer has acknowledged


def tcp_connections() -> dict[int, Connection]:
    """List this network namespace's connections by the kernel's unique id for each. This blocks.

    Raises `OSError` if the kernel lacks the interface, or a sandbox forbids it.
    """
    connections = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for reply in _dump(family):
            cookie, inode = _SOCKET.unpack_from(reply)
            for kind, info in _records(reply[_SOCKET.size :], _ATTRIBUTE):
                if kind == _INET_DIAG_INFO:
                    if len(info) < _TCP_INFO.size:
                        raise OSError("this kernel does not count the bytes of a TCP connection")
                    connections[cookie] = Connection(inode, sum(_TCP_INFO.unpack_from(info)))
    return connections


def _dump(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _STATES)
    header = _MESSAGE.pack(_MESSAGE.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.5)
        kernel.send(header + request)
        while True:
            for kind, body in _records(kernel.recv(1 << 16), _MESSAGE):
                if kind in (_ERROR, _DONE):
                    if error := -struct.unpack_from("=i", body)[0]:
                        raise OSError(error, os.strerror(error))
                    return
                yield body


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Split netlink messages or attributes into (type, body). Each is padded to four bytes."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        yield kind, data[offset + header.size : offset + length]
        offset += (max(length, header.size) + 3) & ~3
