"""Stops the etcd's host if it has just created a key that the other nodes do not have.

This happens at a first launch on machines that share no folder, where the host would wait for its
peers in vain. Otherwise a caller with another key is ignored, because it may be a stranger.
"""

import asyncio
import contextlib

from elastic_agent.embedded_etcd.local_host import LocalEtcdHost
from elastic_agent.platforms.plain import JobKeyError
from rendezvous.embedded.locator import EtcdLocator
from rendezvous.records.job import Job
from rendezvous.settings import Settings
from rendezvous.store import StoreError
from rendezvous.store.embedded_wires import OTHER_KEY_NOTICE
from rendezvous.util.aio import forever

POLL_EVERY = 0.5
# The other nodes get this long to find the etcd, and to learn that they lack its key.
PEERS_WAIT = 5.0


async def stop_if_key_is_unshared(locator: EtcdLocator | None, settings: Settings) -> None:
    """Raise `UsageError` if only agents with another key call. Otherwise run until cancelled."""
    if not (locator and isinstance(locator.etcd_host, LocalEtcdHost) and settings.key.is_new):
        await forever()
        return
    while OTHER_KEY_NOTICE not in locator.etcd_host.first_etcd_output():
        await asyncio.sleep(POLL_EVERY)
    await asyncio.sleep(PEERS_WAIT)
    with contextlib.suppress(StoreError):
        keys = settings.keys
        found = await locator.store.read(keys.job, keys.members, limit=2)
        job = found.readable(keys.job, Job)
        if job and not job.layout.tasks and len(found.under(keys.members)) < 2:
            raise JobKeyError(
                "an agent with a different job key has tried to connect, and no agent has the key "
                "that this agent has just created. "
                f"{settings.key.how_to_share(settings.endpoints[0][0])}."
            )
    await forever()
