"""An agent sends nothing to an etcd that cannot prove that it is the job's."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from elastic_agent import JobClient
from elastic_agent.client.reading import command_settings
from examples.local_etcd import free_port
from rendezvous.errors import UsageError
from rendezvous.options import parse_conf
from rendezvous.store import embedded_wires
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


def test_a_slow_search_for_the_key_is_not_taken_for_a_silent_etcd(cluster):
    static(cluster, port := free_port(), 0).says("joined job")
    settings = command_settings(f"127.0.0.1:{port}", cluster.job_id, "", fallback_id="")
    call_timeout = 2

    def find_keys_slowly():
        time.sleep(call_timeout + 0.1)
        yield from settings.find_keys()

    async def read():
        slow = dataclasses.replace(settings, find_keys=find_keys_slowly)
        with contextlib.closing(slow.open_store(call_timeout)) as store:
            return await store.read(settings.keys.root)

    assert asyncio.run(read()).entries


@pytest.fixture
def stranger():
    """A plain HTTP server that keeps the bodies of its requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.heard += self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard = b""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("scheme", "conf", "is_standard_port", "is_sent"),
    [
        ("", "", False, False),
        ("", "user=trainer", False, False),
        ("", "protocol=http", False, True),
        ("http://", "", False, True),
        ("", "", True, True),
    ],
)
def test_a_command_sends_no_password_to_a_stranger_on_the_port_of_an_embedded_etcd(
    stranger, tmp_path, monkeypatch, scheme, conf, is_standard_port, is_sent
):
    if is_standard_port:
        monkeypatch.setattr(embedded_wires, "ETCD_PORT", stranger.server_port)
    (password := tmp_path / "password").write_text("open sesame")
    endpoint = f"{scheme}127.0.0.1:{stranger.server_port}"
    with pytest.raises(RuntimeError) as raised:
        JobClient(endpoint, conf=f"password_file={password},{conf}").jobs()
    assert (b"sesame" in stranger.heard) == is_sent
    assert ("add protocol=http" in str(raised.value)) != is_sent


def test_a_client_with_a_password_refuses_an_etcd_that_has_none(cluster):
    cluster.conf = f"protocol=http,password_file={cluster.write('password', 'open sesame')}"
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
