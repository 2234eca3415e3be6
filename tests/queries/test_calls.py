"""Calls to agents that are many, frozen, gone or wrong, and calls without the key."""

import asyncio
import contextlib
import functools
import socket
from types import SimpleNamespace

import pytest

from elastic_agent.queries.caller import Call, Limits, ask_all
from elastic_agent.queries.messages import LONGEST_TEXT, SERVICE, Query, Reply
from elastic_agent.queries.server import QueryServer
from elastic_agent.runtime.snapshots.channel import AsyncChannel
from rendezvous.agent_port import AgentPort, call_service
from rendezvous.records.base import Endpoint
from rendezvous.util.aio import forever
from rendezvous.util.net import Ports

QUERY = Query(wants="output", ranks=(0,))


def in_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


def call_to(port, secret="secret"):
    return Call(Endpoint(address="127.0.0.1", port=port), secret, QUERY)


@contextlib.asynccontextmanager
async def serving(handler=None):
    """Yield the port of `handler`, or of a real server whose one worker has printed a line."""
    worker = SimpleNamespace(exit=None, last_output=lambda: ("private\n", ""))
    workers = SimpleNamespace(latest_round=1, latest_workers={0: worker})
    server = QueryServer("secret", None, workers)
    async with AgentPort.open(Ports(is_loopback=True)) as port:
        with port.serving(SERVICE, handler) if handler else server.serving(port):
            yield port.number


@in_a_loop
async def test_frozen_and_dead_agents_hold_up_none_of_512_others():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with serving() as healthy, serving(lambda *_: forever()) as frozen:
            ports = [frozen] * 10 + [closed.getsockname()[1]] + [healthy] * 512
            results = await ask_all(list(map(call_to, ports)), Limits(20, each=2, total=15))
    assert set(results[:10]) == {"did not answer within 2 s, and may be frozen"}
    assert results[10].endswith("Connection refused")
    assert {reply.ranks[0].stdout for reply in results[11:]} == {"private\n"}


@in_a_loop
async def test_connections_and_the_total_time_are_limited():
    callers = []

    async def freeze(_, writer):
        callers.append(writer)
        await forever()

    async with serving(freeze) as port:
        results = await ask_all([call_to(port)] * 512, Limits(7, each=60, total=0.5))
    assert len(callers) == 7
    assert {result.partition(",")[0] for result in results} == {"was not reached within 0.5 s"}


@pytest.mark.parametrize(
    "answer",
    [
        [],
        {"round": 1, "ranks": [{"rank": 0, "state": "dancing"}]},
        {"round": 1, "ranks": [{"rank": 1, "state": "running"}]},
        {"round": 1, "ranks": [{"rank": 0, "state": "running", "stdout": "x" * 30 * LONGEST_TEXT}]},
    ],
    ids=["no object", "unknown state", "another rank", "too long"],
)
@in_a_loop
async def test_an_invalid_reply_is_reported(answer):
    async def reply(reader, writer):
        channel = await AsyncChannel.accept(reader, writer, "secret")
        await channel.receive()
        await channel.send(answer)

    async with serving(reply) as port:
        assert await ask_all([call_to(port)]) == ["sent an invalid reply"]


@in_a_loop
async def test_neither_another_key_nor_a_repeated_request_gets_an_answer():
    async with serving() as port:
        [refused] = await ask_all([call_to(port, "another")])
        assert "does not have its key" in refused

        reader, writer = await call_service("127.0.0.1", port, SERVICE)
        sent = []
        recorder = SimpleNamespace(write=lambda data: (sent.append(data), writer.write(data)))
        recorder.drain = writer.drain
        with contextlib.closing(writer):
            channel = await AsyncChannel.call(reader, recorder, "secret")
            await channel.send(QUERY.model_dump())
            assert Reply.model_validate(await channel.receive()).ranks[0].stdout == "private\n"

        reader, writer = await call_service("127.0.0.1", port, SERVICE)
        with contextlib.closing(writer):
            writer.write(b"".join(sent))
            assert b"private" not in await asyncio.wait_for(reader.read(), 30)
