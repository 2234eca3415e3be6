"""The calls between agents when one of them has lost etcd.

The agent that is called sends a nonce. Then one signed line of JSON goes each way.
"""

import asyncio
import contextlib
import hmac
import itertools
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

from rendezvous.agent_port import GREETING_WAIT, AgentPort, call_service
from rendezvous.core.takeover import Answer, Call
from rendezvous.core.timing import Timing
from rendezvous.records.base import Endpoint, FrozenModel
from rendezvous.settings import Settings
from rendezvous.util.aio import forever, timeout

Ask = Callable[[Endpoint, Call], Awaitable[Answer]]

SERVICE = "calls"
_NONCE = 16


class Peers(Protocol):
    """Makes and answers one agent's calls."""

    peer_port: int

    async def answer_calls(self, answer: Callable[[Call], Answer]) -> None:
        """Reply to each call with `answer`, until cancelled."""

    async def call(self, peer: Endpoint, call: Call) -> Answer:
        """Raises `OSError`, which is `ConnectionRefusedError` if that agent's process is gone."""

    def also_sign_with(self, secret: Callable[[], str | None]) -> None:
        """Also accept agents with another job key, if `secret` returns the same value for both."""


async def ask(peers: Peers, timing: Timing, peer: Endpoint, call: Call) -> Answer:
    """As `Peers.call`, but also raises `OSError` if no answer comes in time."""
    try:
        async with timeout(timing.peer_timeout):
            return await peers.call(peer, call)
    except asyncio.TimeoutError:
        raise OSError("no answer") from None


class PeerStatus:
    """What repeated calls have shown of something that a peer runs: its etcd, or its workers."""

    state: Literal["answers", "silent", "dead"] | None = None  # None until the peer has responded
    misses = 0  # unanswered calls since the last answer

    async def poll(self, ask: Ask, to: Endpoint, call: Call, runs: Callable[[Answer], Any]) -> None:
        try:
            answer = await ask(to, call)
            # A peer that has moved to another embedded etcd runs nothing for the caller's etcd.
            is_running = runs(answer) and answer.follows == call.follows
            self.state, self.misses = "answers" if is_running else "dead", 0
        except ConnectionRefusedError:
            self.state = "dead"
        except OSError:
            self.misses += 1
            if self.state == "answers" and self.misses > 1:  # One miss may only mean load.
                self.state = "silent"


class PeerCalls:
    """`Peers` over TCP. The signatures keep out other jobs, and anyone without the job key."""

    def __init__(self, settings: Settings, port: AgentPort) -> None:
        self._agent_port, self.peer_port = port, port.number
        self._secret = settings.key.derive("calls", settings.keys.root, settings.submission)
        self._other_secret: Callable[[], str | None] = lambda: None

    def also_sign_with(self, secret: Callable[[], str | None]) -> None:
        self._other_secret = secret

    async def answer_calls(self, answer: Callable[[Call], Answer]) -> None:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(nonce := secrets.token_bytes(_NONCE))
            async with timeout(GREETING_WAIT):
                line = await reader.readline()
            call = Call.model_validate_json(self._verified(line, nonce))
            writer.write(self._signed(answer(call), line))

        with self._agent_port.serving(SERVICE, serve):
            await forever()

    async def call(self, peer: Endpoint, call: Call) -> Answer:
        reader, writer = await call_service(peer.address, peer.port, SERVICE)
        with contextlib.closing(writer):
            try:
                writer.write(line := self._signed(call, await reader.readexactly(_NONCE)))
                return Answer.model_validate_json(self._verified(await reader.readline(), line))
            except (ValueError, EOFError):
                raise ConnectionError("no agent of this job has answered") from None

    def _signed(self, message: FrozenModel, in_reply_to: bytes) -> bytes:
        text = message.model_dump_json(exclude_none=True).encode()
        return b"%s %s\n" % (b",".join(self._signatures(text, in_reply_to)), text)

    def _verified(self, line: bytes, in_reply_to: bytes) -> bytes:
        given, _, text = line.rstrip().partition(b" ")
        pairs = itertools.product(given.split(b","), self._signatures(text, in_reply_to))
        if not any(hmac.compare_digest(*pair) for pair in pairs):
            raise ValueError("the signature is wrong")
        return text

    def _signatures(self, text: bytes, in_reply_to: bytes) -> list[bytes]:
        """A signature covers the message that it replies to, so it cannot be replayed."""
        signed = in_reply_to.hex().encode() + b" " + text
        return [
            hmac.digest(secret.encode(), signed, "sha256").hex().encode()
            for secret in (self._secret, self._other_secret())
            if secret
        ]
