"""A small key-value store on an agent's port, through which agents' children coordinate one task.

The tasks are a save between rounds, and a link test with a collective. torch's TCPStore is not used
because it serves anyone. The client is `runtime.meeting_store`. A request is [operation, key, ...].
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from elastic_agent.runtime.snapshots.channel import AsyncChannel
from rendezvous.agent_port import GREETING_WAIT, AgentPort
from rendezvous.util.aio import timeout, within


@contextlib.contextmanager
def serving_meeting(port: AgentPort, name: str, secret: str) -> Iterator[None]:
    """Serve an empty store during the block, to callers that have `secret`."""
    store = _Store()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with timeout(GREETING_WAIT):
            channel = await AsyncChannel.accept(reader, writer, secret)
        while True:
            await channel.send(await store.answer(await channel.receive()))

    with port.serving(name, serve):
        yield


class _Store:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._is_set: dict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def answer(self, request: list[Any]) -> object:
        match request:
            case ["set", key, value]:
                return self._set(key, value)
            case ["get", key]:
                return self._values.get(key)
            case ["add", key, amount]:
                self._set(key, str(total := int(self._values.get(key, "0")) + amount))
                return total
            case ["compare_set", key, expected, desired]:
                if self._values.get(key, "") == expected:
                    self._set(key, desired)
                return self._values.get(key, expected)
            case ["delete", key]:
                self._is_set[key].clear()
                return self._values.pop(key, None) is not None
            case ["wait", key, seconds]:
                return key in self._values or await within(seconds, self._is_set[key].wait())
        raise ValueError("the request is unknown")

    def _set(self, key: str, value: str) -> bool:
        self._values[key] = value
        self._is_set[key].set()
        return True
