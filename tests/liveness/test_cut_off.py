"""Real agents that lose an external etcd. The fixture checks that no two rounds overlap."""

import contextlib
import socket
import threading
import time

import psutil
import pytest

from tests.support.cluster import until
from tests.support.processes import is_dead

NODE_LOST = 3


class Cable:
    """A way to etcd that passes nothing on while `is_cut` is set."""

    def __init__(self, etcd):
        host, port = etcd.split(":")
        self._etcd, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._etcd)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with source, contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.is_cut:
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def cable(cluster):
    cluster.size = 1
    cluster.policy(timeouts={"node_lost": NODE_LOST}, placement={"reuse_after": 0})
    with contextlib.closing(Cable(cluster.endpoint)) as made:
        yield made


def test_a_gang_trains_through_an_outage_and_stops_when_only_the_spare_has_etcd_again(
    cluster, cable
):
    with contextlib.closing(Cable(cluster.endpoint)) as of_spare:
        seated = cluster.start("a", "--rdzv-endpoint", cable.endpoint)
        worker = psutil.Process(cluster.round(1)[0].pid)
        cluster.start("s", "--rdzv-endpoint", of_spare.endpoint)
        until(lambda: cluster.status()["spares"])
        time.sleep(0.5)  # for the membership to reach both
        cable.is_cut = of_spare.is_cut = True
        time.sleep(NODE_LOST + 2)
        assert not is_dead(worker)
        of_spare.is_cut = False
        assert cluster.nodes(2) == ["s"]
        assert is_dead(worker)
        seated.says("It leaves round 1")


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_newcomer_stops_a_cut_off_gang_that_knows_of_no_spare(cluster, cable):
    seated = cluster.start("a", "--rdzv-endpoint", cable.endpoint)
    worker = psutil.Process(cluster.round(1)[0].pid)
    cable.is_cut = True
    until(lambda: cluster.status()["phase"] == "abandoned")
    assert not is_dead(worker)
    cluster.start("s")
    assert cluster.nodes(2) == ["s"]
    seated.says("the job has continued without it")
    cable.is_cut = False
    until(lambda: [spare["node"] for spare in cluster.status()["spares"]] == ["a"])
    cluster.finish()


@pytest.mark.long
@pytest.mark.exhaustive
def test_the_stock_agent_stops_its_workers_too(cluster, cable):
    cluster.has_zombies = True  # Stock counts restarts on each node.
    cluster.conf = f"keep_alive_interval={NODE_LOST},keep_alive_max_attempt=1"
    line = cluster.arguments("--rdzv-backend", "etcd-v3", "--rdzv-endpoint", cable.endpoint)[2:]
    cluster.torchrun(*line, node="a")
    worker = psutil.Process(cluster.round(1)[0].pid)
    cluster.torchrun(*cluster.arguments("--rdzv-backend", "etcd-v3")[2:], node="s")
    until(lambda: cluster.status()["spares"])
    cable.is_cut = True
    cluster.until_noted("started", 2)
    assert is_dead(worker)
    cable.is_cut = False
    cluster.finish()
