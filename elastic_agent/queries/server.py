"""The agent's end of a query. Nothing here runs until a command calls."""

import asyncio
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from elastic_agent.monitor.readings import Probes, Reading, by_rank
from elastic_agent.queries.messages import LONGEST_TEXT, SERVICE, Query, RankReply, Reply
from elastic_agent.runtime.snapshots.channel import AsyncChannel
from elastic_agent.workers import WorkerExit
from rendezvous.agent_port import GREETING_WAIT, AgentPort
from rendezvous.util.aio import timeout
from rendezvous.util.text import signal_name

if TYPE_CHECKING:
    from elastic_agent.workers.survivors import Survivors

_LONGEST_QUERY = 64 << 10
_REPLY_WAIT = 10.0  # By then the caller has given up.


class QueryServer:
    def __init__(self, secret: str, probes: Probes, workers: "Survivors") -> None:
        self._secret, self._probes, self._workers = secret, probes, workers
        # Hang detection inspects the workers too, and so waits behind one query at most.
        self._inspecting = asyncio.Lock()

    def serving(self, port: AgentPort) -> AbstractContextManager[None]:
        return port.serving(SERVICE, self._serve)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with timeout(GREETING_WAIT):
            channel = await AsyncChannel.accept(reader, writer, self._secret)
            query = Query.model_validate(await channel.receive(_LONGEST_QUERY))
        async with timeout(_REPLY_WAIT):
            if query.wants == "stacks":
                async with self._inspecting:
                    readings = {r.rank: r for r in by_rank(await self._probes.inspect())}
                ranks = tuple(self._stack(rank, readings.get(rank)) for rank in query.ranks)
            else:
                ranks = tuple(map(self._output, query.ranks))
            await channel.send(Reply(round=self._workers.latest_round, ranks=ranks).model_dump())

    def _process_state(self, rank: int) -> RankReply:
        worker = self._workers.latest_workers.get(rank)
        if worker is None:
            return RankReply(rank=rank, state="not_started")
        if worker.exit:
            return RankReply(rank=rank, state="exited", ended=_how_it_ended(worker.exit))
        return RankReply(rank=rank, state="running")

    def _stack(self, rank: int, reading: Reading | None) -> RankReply:
        reply = self._process_state(rank)
        if reply.state != "running":
            return reply
        if reading is None:
            return reply.replace(state="no_probe")
        if reading.state == "ended":  # A wrapper lives on, or the exit is about to be reported.
            return reply.replace(state="exited", ended="its Python has exited")
        state = reading.state if reading.state in ("silent", "stopped") else "running"
        # Keep the end, which has the main thread.
        return reply.replace(state=state, stack=reading.stack[-LONGEST_TEXT:])

    def _output(self, rank: int) -> RankReply:
        worker = self._workers.latest_workers.get(rank)
        stdout, stderr = worker.last_output() if worker else ("", "")
        return self._process_state(rank).replace(
            stdout=stdout[-LONGEST_TEXT:], stderr=stderr[-LONGEST_TEXT:]
        )


def _how_it_ended(worker_exit: WorkerExit) -> str:
    if worker_exit.stopped:
        return "was ended by its agent"
    if worker_exit.signal:
        return f"exited with {signal_name(worker_exit.signal)}"
    if worker_exit.exit_code is None:
        return "was lost by its agent"
    return f"exited with code {worker_exit.exit_code}"
