"""Addresses and ports, in either address family."""

import asyncio
import contextlib
import errno
import ipaddress
import random
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import psutil

# A picked port stays free until its server starts, so probing alone could hand it out twice.
_recently_picked: deque[int] = deque(maxlen=256)
_create_server = partial(socket.create_server, backlog=65535)


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(port: int = 0) -> socket.socket:
    """Return a socket that listens on every address of this node."""
    if socket.has_dualstack_ipv6():
        return _create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return _create_server(("", port))


@dataclass(frozen=True)
class Ports:
    """The ports and addresses on which an agent may listen."""

    allowed: range | None = None  # By default the kernel picks a port.
    is_loopback: bool = False
    reserved: set[int] = field(default_factory=set)  # for a server that is not listening yet

    def listen(self, port: int = 0) -> socket.socket:
        """Listen on `port`, or else on any free port that is allowed."""
        if port or self.allowed is None:
            return self._listen(port)
        for candidate in random.SystemRandom().sample(self.allowed, len(self.allowed)):
            with contextlib.suppress(OSError):
                if candidate not in self.reserved:
                    return self._listen(candidate)
        first, last = self.allowed[0], self.allowed[-1]
        problem = f"no port from {first} to {last} is free. Widen --rdzv-conf ports="
        raise OSError(errno.EADDRINUSE, problem)

    @contextlib.contextmanager
    def reserving(self) -> Iterator[int]:
        """Yield a free port, for a child process to listen on during the block."""
        if self.allowed is None:
            port = free_port()
        else:
            with self.listen() as probe:
                port = probe.getsockname()[1]
        self.reserved.add(port)
        try:
            yield port
        finally:
            self.reserved.discard(port)

    def _listen(self, port: int) -> socket.socket:
        return _create_server(("127.0.0.1", port)) if self.is_loopback else listen(port)


def free_port() -> int:
    """Pick a port below the kernel's ephemeral range, so that no outgoing connection takes it."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            if port not in _recently_picked:
                probe.bind(("", port))
                _recently_picked.append(port)
                return port


def keep_alive(stream: asyncio.StreamWriter | asyncio.Transport) -> None:
    """Turn on TCP keepalive, so that the connection fails if its other end vanishes."""
    connection = stream.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)


def is_same_host(one: str, other: str) -> bool:
    """Whether two texts are the same address, or one name with more or less of its domain."""
    if _ip(one) or _ip(other):
        return _ip(one) == _ip(other)
    labels = (name.lower().rstrip(".").split(".") for name in (one, other))
    return all(ours == theirs for ours, theirs in zip(*labels, strict=False))


def is_local(host: str) -> bool:
    """Whether `host` is this machine's name, or resolves to one of its addresses."""
    if is_same_host(host, socket.gethostname()):
        return True
    with contextlib.suppress(OSError, UnicodeError):
        own = {_ip(a.address) for addresses in psutil.net_if_addrs().values() for a in addresses}
        found = (_ip(str(entry[4][0])) for entry in socket.getaddrinfo(host, None))
        return any(address in own or address.is_loopback for address in found if address)
    return False


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse an address, ignoring an IPv6 zone or an IPv4 mapping. Return None for a name."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(text.partition("%")[0].rstrip("."))
        return getattr(address, "ipv4_mapped", None) or address
    return None


def interface_addresses() -> dict[str, str | None]:
    """Return each interface's address, IPv4 if it has both. One that is down has None.

    An IPv6 link-local address does not count: another node could not use it without a zone.
    """
    states, found = psutil.net_if_stats(), {}
    for name, entries in psutil.net_if_addrs().items():
        usable = [entry.address for entry in entries if entry.family == socket.AF_INET]
        ipv6 = (_ip(entry.address) for entry in entries if entry.family == socket.AF_INET6)
        usable += [str(address) for address in ipv6 if address and not address.is_link_local]
        is_down = name in states and not states[name].isup
        found[name] = usable[0] if usable and not is_down else None
    return dict.fromkeys(states) | found


def routable_address(etcd: Sequence[tuple[str, int]]) -> str:
    """Return an address at which the other nodes can probably reach this one.

    The best guess is the source address of the route to etcd, since all nodes reach etcd. The host
    name comes second, because it often does not resolve, or resolves to loopback.
    """
    for address in _candidates(etcd):
        if (parsed := _ip(address)) and not parsed.is_loopback and not parsed.is_link_local:
            return address
    return next(_sources(etcd), "localhost")


def _candidates(etcd: Sequence[tuple[str, int]]) -> Iterator[str]:
    yield from _sources(etcd)
    yield from _sources([(socket.gethostname(), 1)])
    states = psutil.net_if_stats()
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, addresses in psutil.net_if_addrs().items():
            if name in states and states[name].isup:
                yield from (entry.address for entry in addresses if entry.family == family)


def _sources(peers: Sequence[tuple[str, int]]) -> Iterator[str]:
    """The local addresses that the routes to `peers` start at. Nothing is sent."""
    for host, port in peers:
        with contextlib.suppress(OSError, UnicodeError):
            for family, kind, _, _, peer in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(peer)
                    yield probe.getsockname()[0]
