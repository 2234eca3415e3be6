import asyncio
from dataclasses import replace

import pytest

from rendezvous.agent_port import AgentPort, call_service
from rendezvous.core.takeover import Answer, Call
from rendezvous.job_key import JobKey
from rendezvous.liveness.peer_calls import SERVICE, PeerCalls, PeerStatus
from rendezvous.records.base import Endpoint
from rendezvous.settings import Settings
from rendezvous.util.aio import race

OURS = Settings("job", submission="1")


def calling(call, heard, keyless_secret=None):
    """Run `call` with the port of an agent that answers calls."""

    def answer(call):
        heard.append(call.agent)
        return Answer(callers=7)

    async def main():
        async with AgentPort.open(OURS.ports) as port:
            callee = PeerCalls(OURS, port)
            callee.also_sign_with(lambda: keyless_secret)
            return await race(callee.answer_calls(answer), call(port))

    return asyncio.run(main())


def call_from(settings, heard, keyless_secrets=(None, None)):
    async def call(port):
        caller = PeerCalls(settings, port)
        caller.also_sign_with(lambda: keyless_secrets[1])
        return await caller.call(Endpoint(address="127.0.0.1", port=port.number), Call(agent="x"))

    return calling(call, heard, keyless_secrets[0])


def test_an_agent_of_the_job_is_answered():
    assert (call_from(OURS, heard := []).callers, heard) == (7, ["x"])


@pytest.mark.parametrize("other", [{"job_id": "other"}, {"submission": "2"}, {"key": JobKey()}])
def test_nobody_else_is_heard_and_that_is_not_taken_for_a_death(other):
    with pytest.raises(OSError) as raised:
        call_from(replace(OURS, **other), heard := [])
    assert not heard and not isinstance(raised.value, ConnectionRefusedError)


def test_an_agent_with_another_key_is_heard_only_once_the_job_is_known_to_have_such_agents():
    other = replace(OURS, key=JobKey())
    assert call_from(other, [], ("run", "run")).callers == 7
    for secrets in ((None, "run"), ("run", "another run")):
        with pytest.raises(OSError):
            call_from(other, heard := [], secrets)
        assert not heard


@pytest.mark.parametrize("secrets", [(None, "run"), ("run", None)])
def test_agents_with_the_same_key_hear_each_other_if_only_one_knows_of_other_keys(secrets):
    assert call_from(OURS, [], secrets).callers == 7


def test_a_call_that_was_overheard_cannot_be_made_again():
    async def call_twice(port):
        answers, line = [], None
        for _ in range(2):
            reader, writer = await call_service("127.0.0.1", port.number, SERVICE)
            nonce = await reader.readexactly(16)
            writer.write(line := line or PeerCalls(OURS, port)._signed(Call(agent="x"), nonce))
            answers.append(bool(await reader.read()))
            writer.close()
        return answers

    assert (calling(call_twice, heard := []), heard) == ([True, False], ["x"])


RUNS, IDLE, MISS, REFUSED = Answer(runs_etcd=True), Answer(), OSError(), ConnectionRefusedError()


@pytest.mark.parametrize(
    ("replies", "state"),
    [
        ([MISS, MISS], None),
        ([RUNS, MISS], "answers"),
        ([RUNS, MISS, RUNS, MISS], "answers"),
        ([RUNS, MISS, MISS], "silent"),
        ([RUNS, IDLE], "dead"),
        ([RUNS, REFUSED, MISS, MISS], "dead"),
    ],
)
def test_a_peer_is_silent_after_two_misses_and_dead_after_one_refusal(replies, state):
    async def ask(peer, call):
        if isinstance(reply, OSError):
            raise reply
        return reply

    status = PeerStatus()
    for reply in replies:  # noqa: B007
        asyncio.run(status.poll(ask, None, Call(agent="x"), lambda answer: answer.runs_etcd))
    assert status.state == state
