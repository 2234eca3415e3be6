"""Tries each of our protocols at some ports, and prints which of them has let it in at each.

It is given all that is public about a job, and uses the key in its home folder or else one of its
own. As a `stranger` it becomes the user nobody, if it has been started by root.
"""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import sys
from types import SimpleNamespace

from elastic_agent.code import transfer
from elastic_agent.platforms.job_keys import keys_for_command
from elastic_agent.runtime.snapshots.channel import Channel
from rendezvous.core.takeover import Call
from rendezvous.job_key import JobKey
from rendezvous.liveness.peer_calls import PeerCalls
from rendezvous.records.base import Endpoint
from rendezvous.settings import Settings
from rendezvous.store import StoreError, certificates
from rendezvous.store.etcd import EtcdStore
from rendezvous.store.gateway import Gateway
from rendezvous.store.transport import Transport

NOBODY = 65534
WAIT = 20


async def read_etcd(port, settings, tls):
    store = EtcdStore(Transport([Gateway("127.0.0.1", port, tls)], None, WAIT))
    with contextlib.closing(store):
        assert (await store.read(settings.keys.job)).entries


def trusting_anyone(context):
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def open_snapshots(port, secret):
    with socket.create_connection(("127.0.0.1", port), WAIT) as connection:
        Channel(connection, secret, is_caller=True)


def attempts(port, settings, run):
    key, job_id, peer = settings.key, settings.job_id, Endpoint(address="127.0.0.1", port=port)
    keyless = PeerCalls(Settings(job_id), SimpleNamespace(number=0))
    keyless.also_sign_with(lambda: run)
    contexts = {
        "etcd": trusting_anyone(certificates.client_context(key, job_id)),
        "etcd as another job": trusting_anyone(certificates.client_context(key, "another")),
        "etcd with no certificate": trusting_anyone(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)),
        "etcd with no TLS": None,
    }
    return {name: read_etcd(port, settings, tls) for name, tls in contexts.items()} | {
        "calls": PeerCalls(settings, SimpleNamespace(number=0)).call(peer, Call(agent="x")),
        "calls with no key": keyless.call(peer, Call(agent="x")),
        "code": asyncio.to_thread(transfer.fetch, peer, key, run),
        "snapshots": asyncio.to_thread(open_snapshots, port, key.derive("snapshots", job_id, run)),
    }


async def admitted_at(port, settings, run):
    tried = attempts(port, settings, run)
    outcomes = await asyncio.gather(*tried.values(), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception) and not isinstance(outcome, OSError | StoreError):
            raise outcome
    return [
        name for name, end in zip(tried, outcomes, strict=True) if not isinstance(end, Exception)
    ]


async def main(who, job):
    # Another user may not be able to read this Python's files, so all imports must come first.
    await asyncio.to_thread(certificates.client_context, JobKey(), None)
    "".encode("idna")
    if who == "stranger" and os.getuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    key = next(keys_for_command(os.environ, None), JobKey())
    settings = Settings(job["id"], submission=job["submission"], key=key)
    found = await asyncio.gather(
        *(admitted_at(port, settings, job["run"]) for port in job["ports"])
    )
    print(json.dumps(found))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
