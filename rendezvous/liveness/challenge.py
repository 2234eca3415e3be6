"""Challenges: asking an agent, through the store, to show that it is alive."""

import asyncio
import contextlib
import logging

from rendezvous.core.blame import EVICTION_WAIT
from rendezvous.keys import Keys
from rendezvous.liveness.beacon import Beacon
from rendezvous.records.agents import AgentRecord, Challenge, Claim, Election
from rendezvous.records.base import Endpoint
from rendezvous.store import (
    Change,
    Delete,
    Put,
    Store,
    StoreError,
    read_until,
    retry_until_answered,
)
from rendezvous.util.aio import within

log = logging.getLogger(__name__)

ANSWER_WAIT = 2.0


async def answers(store: Store, keys: Keys, agent: str) -> bool:
    """Whether `agent` answers a challenge in time. An agent that does not is not evicted."""
    key = keys.challenge(agent)
    with contextlib.suppress(StoreError):
        await store.write([Put(key, Challenge().encode())], {key: 0})
        gone = read_until(store, key, wanted=lambda found: not found.entries)
        if await within(ANSWER_WAIT, gone):
            return bool((await store.read(keys.member(agent))).entries)
    return False


async def evict_when_dead(
    store: Store, keys: Keys, beacon: Beacon, agent: str, endpoint: Endpoint
) -> None:
    """Watch `agent` until cancelled. If it dies, delete its keys without waiting for its leases."""
    while True:
        await beacon.until_refused(endpoint, agent)
        await _evict_unless_it_answers(store, keys, agent)


@retry_until_answered
async def _evict_unless_it_answers(store: Store, keys: Keys, agent: str) -> None:
    key, member = keys.challenge(agent), keys.member(agent)
    await store.write([Put(key, Challenge().encode())], {key: 0})
    asked = (await store.read(key)).revision_of(key)
    await asyncio.sleep(EVICTION_WAIT)

    while True:
        found = await store.read(key, member, keys.election)
        record = found.readable(member, AgentRecord)
        if not asked or found.revision_of(key) != asked or record is None:
            return
        changes: list[Change] = [Delete(member), Put(key, Challenge(failed=True).encode())]
        expect = {key: asked, member: found.revision_of(member)}
        if (election := found.readable(keys.election, Election)) and election.agent == agent:
            changes.append(Delete(keys.election))
            expect[keys.election] = found.revision_of(keys.election)
        if record.asks_for is not None:
            claim_key = keys.claim(record.asks_for)
            claims = await store.read(claim_key)
            if (claim := claims.readable(claim_key, Claim)) and claim.agent == agent:
                changes.append(Delete(claim_key))
                expect[claim_key] = claims.revision_of(claim_key)
        # Log before writing, because deleting the agent's keys gets this task cancelled.
        log.info("the agent on %s has died.", record.node)
        if await store.write(changes, expect):
            return
