"""An agent sends nothing to an etcd that cannot prove that it is the job's."""

import pytest

from elastic_agent import JobClient
from examples.local_etcd import free_port
from rendezvous.errors import UsageError
from rendezvous.options import parse_conf
from tests.support.cluster import PUPPET
from tests.support.etcd import stored


def static(cluster, port, rank, *flags, env=None):
    line = ["--master-addr", "127.0.0.1", "--master-port", port, "--nnodes", 2, "--node-rank", rank]
    line += ["--rdzv-id", cluster.job_id, *flags]
    return cluster.torchrun("--agent", "resilient", *line, PUPPET, node=f"n{rank}", env=env)


def test_an_etcd_that_somebody_else_has_started_on_the_jobs_port_is_not_used(cluster):
    port = cluster.endpoint.rpartition(":")[2]
    host, other = static(cluster, port, 0), static(cluster, port, 1)
    assert [host.wait(), other.wait()] == [2, 2]
    host.says(f"cannot listen on port {port} for etcd")
    other.says("has no TLS, so no agent of this job and version has started it")
    assert not stored(cluster)


def test_another_job_of_the_same_user_is_not_joined(cluster):
    static(cluster, port := free_port(), 0).says("joined job")
    other = static(cluster, port, 1, "--rdzv-id", "other", "--rdzv-conf", "read_timeout=1")
    assert other.wait() == 2
    other.says("is another job's. Give each job its own port")
    cluster.endpoint = f"127.0.0.1:{port}"
    assert JobClient(cluster.endpoint).jobs() == [cluster.job_id]


def test_a_client_with_a_password_refuses_an_etcd_that_has_none(cluster):
    cluster.conf = f"password_file={cluster.write('password', 'open sesame')}"
    code, said = cluster.resilient("status")
    assert code == 1 and "It admits anyone" in said
    agent = cluster.start("a", "--rdzv-conf", f"{cluster.conf},read_timeout=0.5")
    assert agent.wait() == 2
    agent.says("authentication is not enabled.*etcdctl auth enable")
    assert not stored(cluster)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((key, "password_file") for key in ("pasword_file", "password-file", "PASSWORD_FILE")),
        *((key, "password_file") for key in ("passwd", "pwfile", "secret_file")),
        *(("ca_crt", "cacert"), ("protocl", "protocol"), ("usr", "user"), ("port", "ports")),
    ],
)
def test_a_misspelt_key_that_protects_the_job_is_an_error(given, meant):
    with pytest.raises(UsageError, match=f"'{given}' is unknown. Did you mean '{meant}'"):
        parse_conf(f"{given}=value")


def test_a_key_of_another_backend_is_still_only_warned_of(caplog):
    assert parse_conf("use_libuv=0,rank=1") == parse_conf("")
    assert "'use_libuv' is unknown, and is ignored" in caplog.text


@pytest.mark.parametrize(
    "text", ["30000", "30000-30002", "30010-30000", "0-9", "65530-65540", "a-b"]
)
def test_a_bad_range_of_ports_is_named(text):
    with pytest.raises(UsageError, match="Write FIRST-LAST"):
        parse_conf(f"ports={text}")
