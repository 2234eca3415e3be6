"""The messages between an agent, its workers and its snapshot server."""

import asyncio
import os
import socket
from contextlib import closing

import pytest

from elastic_agent.process.channel import Channel
from elastic_agent.runtime import local_channel
from elastic_agent.runtime.local_channel import LocalChannel
from elastic_agent.runtime.threads import in_thread


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield LocalChannel(ours), LocalChannel(theirs)


def test_long_messages_from_several_threads_reach_the_agent_whole(pair):
    worker, agent = pair
    messages = [letter * 500_000 for letter in "abc"]

    async def read():
        with closing(Channel(agent.socket)) as channel:
            return [await channel.readline() for _ in messages]

    for message in messages:
        in_thread(lambda message=message: worker.send(message))
    assert sorted(asyncio.run(read())) == list(map(local_channel.encode, messages))


def test_descriptors_come_with_their_message_and_no_child_inherits_them(pair, tmp_path):
    sender, receiver = pair
    with open(tmp_path / "file", "w") as file:
        sender.send("here", [file.fileno()])
        fds = []
        assert receiver.receive(fds) == "here"
        assert os.path.sameopenfile(fds[0], file.fileno()) and not os.get_inheritable(fds[0])
    os.close(fds[0])


def test_the_half_message_of_a_killed_sender_counts_as_a_hang_up(pair):
    sender, receiver = pair
    sender.socket.sendall(b'"whole"\n"ha')
    sender.close()
    assert [receiver.receive(), receiver.receive()] == ["whole", None]


def test_a_greeting_needs_the_token_of_the_address():
    address = local_channel.new_address()
    with (
        local_channel.listen(address) as listener,
        closing(LocalChannel.connect(address, 7)),
        closing(LocalChannel(listener.accept()[0])) as server,
    ):
        greeting = server.readline()
    assert local_channel.rank_in(greeting, address) == 7
    with pytest.raises(ValueError, match="token"):
        local_channel.rank_in(greeting, local_channel.new_address())
