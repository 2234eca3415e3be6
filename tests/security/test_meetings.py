"""The store in which the agents' children meet behaves as torch's, and only for the job."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from elastic_agent.meeting_server import serving_meeting
from elastic_agent.runtime.meeting_store import MeetingStore
from elastic_agent.runtime.store_collectives import StoreCollectives
from rendezvous.agent_port import AgentPort
from rendezvous.util.net import Ports


def meet(work, secret="secret"):
    def connect_and_work(port):
        return work(MeetingStore("127.0.0.1", port, "meeting", secret, 0))

    async def main():
        async with AgentPort.open(Ports()) as port:
            with serving_meeting(port, "meeting", "secret"):
                return await asyncio.to_thread(connect_and_work, port.number)

    return asyncio.run(main())


def test_it_answers_as_torchs_own_store_does():
    def answers(store):
        prefixed = dist.PrefixStore("prefix", store)
        prefixed.set("bytes", bytes(range(256)))
        with pytest.raises(dist.DistStoreError):
            prefixed.wait(["never"], timedelta(seconds=0.01))
        return [
            prefixed.get("bytes"),
            *(prefixed.add("count", amount) for amount in (2, 3, 0)),
            *(prefixed.compare_set("once", *pair) for pair in ("xy", ("", "a"), ("", "b"), "ac")),
            *(prefixed.check(keys) for keys in (["once"], ["once", "never"])),
            *(prefixed.delete_key("once") for _ in range(2)),
            prefixed.check(["once"]),
        ]

    assert meet(answers) == answers(dist.HashStore())


def test_ranks_that_share_one_client_wait_for_each_other():
    def agree(store):
        def as_rank(rank):
            return StoreCollectives(store, "name", rank, 8).maximum("topic", [rank, -rank])

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(as_rank, range(8)))

    assert meet(agree) == [[7, 0]] * 8


def test_a_caller_without_the_secret_is_refused():
    with pytest.raises(dist.DistNetworkError):
        meet(lambda store: store.set("key", "value"), secret="a guess")
