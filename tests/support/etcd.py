"""Doing to an etcd what an administrator would."""

import asyncio
import contextlib
import json
import urllib.request

from elastic_agent.client.reading import command_settings
from rendezvous.options import parse_conf
from rendezvous.settings import etcd_settings


def settings_for(endpoint, job_id="job", **conf):
    return etcd_settings(endpoint, job_id, parse_conf(conf))


def call(endpoint, path, request, **conf):
    async def run():
        with contextlib.closing(settings_for(endpoint, **conf).open_transport()) as etcd:
            return await etcd.call(path, request)

    return asyncio.run(run())


def post(endpoint, path, request):
    """For answers without a header, which our own client takes for a stranger's."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{endpoint}/v3/{path}", json.dumps(request).encode()) as answer:
        return json.load(answer)


def with_store(endpoint, action):
    async def run():
        settings = command_settings(endpoint, "job", "", fallback_id="job")
        with contextlib.closing(settings.open_store()) as store:
            return await action(store)

    return asyncio.run(run())


def stored(cluster):
    """Every key of the cluster's job, without its prefix, and its entry."""
    root = keys_of(cluster).root
    found = with_store(cluster.endpoint, lambda store: store.read(root))
    return {key.removeprefix(root): entry for key, entry in found.entries.items()}


def write(cluster, *changes):
    with_store(cluster.endpoint, lambda store: store.write(changes, {}))


def keys_of(cluster):
    return settings_for(cluster.endpoint, cluster.job_id).keys
