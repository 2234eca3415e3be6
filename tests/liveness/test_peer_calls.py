import asyncio
import contextlib
from dataclasses import replace

import pytest

from rendezvous.core.takeover import Answer, Call
from rendezvous.liveness.peer_calls import PeerCalls
from rendezvous.records import Endpoint
from rendezvous.settings import Settings
from rendezvous.store.transport import Login
from rendezvous.util.aio import race

OURS = Settings("job", login=Login("root", "sesame"), submission="1")


def call_from(settings, heard, secrets=None):
    def answer(call):
        heard.append(call.agent)
        return Answer(callers=7)

    async def main():
        with (
            contextlib.closing(PeerCalls(OURS)) as callee,
            contextlib.closing(PeerCalls(settings)) as caller,
        ):
            if secrets:
                callee.sign_with(lambda: secrets[0])
                caller.sign_with(lambda: secrets[1])
            peer = Endpoint(address="127.0.0.1", port=callee.peer_port)
            return await race(callee.answer_calls(answer), caller.call(peer, Call(agent="x")))

    return asyncio.run(main())


def test_an_agent_of_the_job_is_answered():
    assert (call_from(OURS, heard := []).callers, heard) == (7, ["x"])


@pytest.mark.parametrize(
    "other", [{"job_id": "other"}, {"submission": "2"}, {"login": Login("root", "guess")}]
)
def test_nobody_else_is_heard_and_that_is_not_taken_for_a_death(other):
    with pytest.raises(OSError) as raised:
        call_from(replace(OURS, **other), heard := [])
    assert not heard and not isinstance(raised.value, ConnectionRefusedError)


def test_with_an_external_etcd_the_runs_secret_counts_and_the_login_does_not():
    other_user = replace(OURS, login=Login("guest", "other"))
    assert call_from(other_user, [], ("secret", "secret")).callers == 7
    with pytest.raises(OSError):
        call_from(OURS, heard := [], ("secret", ""))
    assert not heard
