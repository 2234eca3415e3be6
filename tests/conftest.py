import contextlib
import signal

import pytest

from examples.local_etcd import LocalEtcd
from tests.cluster import Cluster

# A shell's `&` and nohup ignore these. Agents would inherit that, and honour it.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with LocalEtcd(tmp_path_factory.mktemp("etcd") / "shared") as server:
        yield server


@pytest.fixture
def cluster(etcd, tmp_path):
    with contextlib.closing(Cluster(tmp_path / "job", etcd.endpoint)) as made:
        yield made
        made.check_promises()
