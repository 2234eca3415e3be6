"""This node's end of a test of the network: an echo for its partners, and its own calls to them."""

import asyncio
import contextlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence

from elastic_agent.monitor.readings import Transport
from elastic_agent.process.command import run_command
from elastic_agent.process.kept_process import own_command
from rendezvous.core.network import COLLECTIVE_LIMIT, TCP_LIMIT
from rendezvous.records import Backend, Partner
from rendezvous.util.aio import timeout
from rendezvous.util.net import listen
from rendezvous.util.text import duration, printable, shortened

log = logging.getLogger(__name__)

# A link that drops large packets passes a greeting, and stalls on this.
MESSAGE_BYTES = 1 << 20
# A call is made twice, so that one pause of an agent or a switch fails no link.
RETRY_PAUSE = 1.0
CALL_LIMIT = 0.45 * (TCP_LIMIT - RETRY_PAUSE)
_LONGEST_PROBLEM = 200


class TcpNetwork:
    def __init__(self, agent: str, workers: int) -> None:
        self._agent, self._workers = agent, workers
        self._echo = listen()
        # A child serves a TCPStore on this. Partners that come before it does wait in the backlog.
        self._meeting = listen()
        self._server: asyncio.Server | None = None
        self.echo_port: int = self._echo.getsockname()[1]
        self.meeting_port: int = self._meeting.getsockname()[1]

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._answer, sock=self._echo)

    def close(self) -> None:
        (self._server or self._echo).close()
        self._meeting.close()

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
    ) -> dict[str, str]:
        shared = next((transport.variables for transport in transports.values()), {})
        plan = {
            "test": test,
            "backend": backend,
            "agent": self._agent,
            "port": self.meeting_port,
            "partners": [partner.model_dump() for partner in partners],
            "workers": [
                transports[n].variables if n in transports else shared | {"LOCAL_RANK": str(n)}
                for n in range(self._workers)
            ],
        }
        with tempfile.TemporaryFile() as results:
            failure = await run_command(
                own_command("elastic_agent.diagnosis.collective_test"),
                limit=COLLECTIVE_LIMIT,
                stdin=json.dumps(plan).encode(),
                fds={3: self._meeting.fileno(), 4: results.fileno()},
            )
            results.seek(0)
            lines = [json.loads(line) for line in results]
        for untried in [failure, *(line.get("untried") for line in lines)]:
            if untried:
                log.warning("a test with a collective is inconclusive: %s.", _one_line(untried))
        return {line["partner"]: _one_line(line["problem"]) for line in lines if "problem" in line}

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        failures = (OSError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.suppress(*failures):
            async with timeout(TCP_LIMIT):
                writer.write(_greeting(self._agent))
                while data := await reader.read(MESSAGE_BYTES):
                    writer.write(data)
                    await writer.drain()
        writer.transport.abort()


async def _call(partner: Partner) -> str:
    greeting, message = _greeting(partner.agent), os.urandom(MESSAGE_BYTES)
    step = f"connecting to {partner.address}"
    try:
        with contextlib.ExitStack() as stack:
            async with timeout(CALL_LIMIT):
                reader, writer = await asyncio.open_connection(partner.address, partner.port)
                stack.callback(writer.transport.abort)
                if await reader.readexactly(len(greeting)) != greeting:
                    return f"another program answers at {partner.address}"
                step = f"sending 1 MiB to {partner.address} and back"
                writer.write(message)
                is_intact = await reader.readexactly(len(message)) == message
                return "" if is_intact else f"{step} has changed it"
    except asyncio.TimeoutError:
        return f"{step} did not end within {duration(round(CALL_LIMIT))}"
    except (OSError, EOFError, UnicodeError) as error:
        return f"{step} failed ({error})"


def _greeting(agent: str) -> bytes:
    return f"torchrun-resilient echo {agent}\n".encode()


def _one_line(text: str) -> str:
    return shortened(printable(text), _LONGEST_PROBLEM, " ... ")
