import socket
from types import SimpleNamespace

import psutil
import pytest

from rendezvous.util.net import free_port, is_local


def test_ports_that_are_picked_together_differ():
    for _ in range(10):
        assert len({free_port() for _ in range(200)}) == 200


@pytest.mark.parametrize(
    ("own_name", "host", "expected"),
    [
        ("10.0.0.7", "10.0.0.5", False),
        ("10", "10.0.0.5", False),
        ("10.0.0.7", "10.0.0.7", True),
        ("a.cluster1", "a.cluster2", False),
        ("a.cluster1", "ab", False),
        ("a.cluster1", "a", True),
        ("a", "a.cluster1", True),
        ("a.cluster1.example", "a.cluster1", True),
        ("a.cluster1", "A.Cluster1.", True),
        ("2001:db8::7", "2001:DB8:0::7", True),
        ("::ffff:10.0.0.7", "::ffff:10.0.0.5", False),
        ("a", "192.0.2.1", True),
        ("a", "::ffff:192.0.2.1", True),
        ("a", "fe80::1", True),
        ("a", "::1", True),
    ],
)
def test_a_host_is_local_by_its_whole_name_or_its_address(monkeypatch, own_name, host, expected):
    interface = [SimpleNamespace(address=a) for a in ("192.0.2.1", "fe80::1%eth0", "0:1:2:3:4:5")]
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "gethostname", lambda: own_name)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a: resolve(*a, flags=socket.AI_NUMERICHOST))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": interface})
    assert is_local(host) is expected
