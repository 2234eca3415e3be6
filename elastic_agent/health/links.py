"""This node's side of a link test: an echo server for its partners, and its calls to theirs."""

import asyncio
import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence

from elastic_agent.meeting_server import serving_meeting
from elastic_agent.monitor.readings import Transport
from elastic_agent.process.command import run_command
from elastic_agent.process.kept_process import own_command
from rendezvous.agent_port import AgentPort, call_service, private_name
from rendezvous.core.link_tests import COLLECTIVE_LIMIT, TCP_LIMIT
from rendezvous.records.nodes import Backend, Partner
from rendezvous.util.aio import timeout
from rendezvous.util.text import duration, printable, shortened

log = logging.getLogger(__name__)

# The message is large, because a link that drops large packets still passes a greeting.
MESSAGE_BYTES = 1 << 20
# A failed call is retried once, so that a brief pause of an agent or a switch fails no link.
RETRY_PAUSE = 1.0
CALL_LIMIT = 0.45 * (TCP_LIMIT - RETRY_PAUSE)
_LONGEST_PROBLEM = 200


class TcpNetwork:
    def __init__(self, agent: str, workers: int, port: AgentPort, secret: str) -> None:
        """`secret` guards the store through which the two sides of a collective connect."""
        self._agent, self._workers, self._port, self._secret = agent, workers, port, secret

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """Answer the partners' calls during the block."""
        return self._port.serving(private_name("echo", self._agent), self._echo)

    async def call(self, partner: Partner) -> str:
        if await _call(partner):
            await asyncio.sleep(RETRY_PAUSE)
            return _one_line(await _call(partner))
        return ""

    async def run_collectives(
        self,
        test: int,
        backend: Backend,
        partners: Sequence[Partner],
        transports: Mapping[int, Transport],
        keyless_secret: str | None = None,
    ) -> dict[str, str]:
        meeting = f"link test {test}"
        secret = keyless_secret or self._secret
        shared = next((transport.variables for transport in transports.values()), {})
        plan = {
            "meeting": meeting,
            "secret": secret,
            "backend": backend,
            "agent": self._agent,
            "port": self._port.number,
            "partners": [partner.model_dump() for partner in partners],
            "workers": [
                transports[n].variables if n in transports else shared | {"LOCAL_RANK": str(n)}
                for n in range(self._workers)
            ],
        }
        with tempfile.TemporaryFile() as results, serving_meeting(self._port, meeting, secret):
            failure = await run_command(
                own_command("elastic_agent.health.collective_test"),
                limit=COLLECTIVE_LIMIT,
                stdin=json.dumps(plan).encode(),
                fds={3: results.fileno()},
            )
            results.seek(0)
            lines = [json.loads(line) for line in results]
        for untried in [failure, *(line.get("untried") for line in lines)]:
            if untried:
                log.warning("a test with a collective is inconclusive: %s.", _one_line(untried))
        return {line["partner"]: _one_line(line["problem"]) for line in lines if "problem" in line}

    async def _echo(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with timeout(TCP_LIMIT):
                writer.write(_greeting(self._agent))
                while data := await reader.read(MESSAGE_BYTES):
                    writer.write(data)
                    await writer.drain()
        finally:
            writer.transport.abort()


async def _call(partner: Partner) -> str:
    greeting, message = _greeting(partner.agent), os.urandom(MESSAGE_BYTES)
    service = private_name("echo", partner.agent)
    step = f"connecting to {partner.address}"
    try:
        with contextlib.ExitStack() as stack:
            async with timeout(CALL_LIMIT):
                reader, writer = await call_service(partner.address, partner.port, service)
                stack.callback(writer.transport.abort)
                if await reader.readline() != greeting:
                    return f"another program answers at {partner.address}"
                step = f"sending 1 MiB to {partner.address} and back"
                writer.write(message)
                is_intact = await reader.readexactly(len(message)) == message
                return "" if is_intact else f"{step} has changed it"
    except asyncio.TimeoutError:
        return f"{step} did not finish within {duration(round(CALL_LIMIT))}"
    except (OSError, EOFError, ValueError) as error:
        return f"{step} failed ({error})"


def _greeting(agent: str) -> bytes:
    return private_name("echo's greeting", agent).encode() + b"\n"


def _one_line(text: str) -> str:
    return shortened(printable(text), _LONGEST_PROBLEM, " ... ")
