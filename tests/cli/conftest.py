import pytest

from examples.local_etcd import LocalEtcd


@pytest.fixture
def own_etcd(cluster, tmp_path):
    """For a test that lists all jobs, or that ends the etcd."""
    with LocalEtcd(tmp_path / "etcd") as server:
        cluster.endpoint = server.endpoint
        yield server
