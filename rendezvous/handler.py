"""The rendezvous as a torch `RendezvousHandler`, which is `--rdzv-backend etcd-v3`.

Stock torchrun's agent drives the handler through torch's interface. `ResilientAgent` only reads the
handler's `request`, so nothing is opened until `next_rendezvous` is called.
"""

import asyncio
import atexit
import contextlib
import logging
import math
import signal
import sys
from collections.abc import Awaitable
from typing import Any

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic import rendezvous as elastic
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from rendezvous.agent_port import AgentPort
from rendezvous.core.gang import Limits, RestartDecision
from rendezvous.member.joining import REPLAYED
from rendezvous.member.member import Member
from rendezvous.member.round_store import STORE_TIMEOUT, TcpRoundStore
from rendezvous.participant import Participant, connect
from rendezvous.records.agents import Seat
from rendezvous.records.faults import Fault
from rendezvous.records.job import Job, RestartCounters, Verdict
from rendezvous.records.spec import JobSpec, Task
from rendezvous.settings import JoinRequest
from rendezvous.util.aio import LoopThread, race, within
from rendezvous.version import VERSION

log = logging.getLogger(__name__)

LEAVING_WAIT = 10.0


class EtcdHandler(elastic.RendezvousHandler):
    def __init__(self, request: JoinRequest) -> None:
        self.request = request
        self._loop: LoopThread | None = None
        self._agent: _StockAgent | None = None

    def get_backend(self) -> str:
        return "etcd-v3"

    def get_run_id(self) -> str:
        return self.request.settings.job_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> elastic.RendezvousInfo:
        if self._agent is None:
            self._agent = _StockAgent(self.request)
            atexit.register(self._leave, None)  # The stock agent calls nothing after a signal.
        self._loop = self._loop or LoopThread()
        outcome = self._loop.call(self._agent.next_round())
        if isinstance(outcome, Verdict):
            if outcome.succeeded:
                raise SystemExit(0)  # The only way for a spare to tell torchrun that all is well.
            raise elastic.RendezvousClosedError(outcome.reason)
        job, seat = outcome
        assert job.master
        client = TCPStore(job.master.address, job.master.port, timeout=STORE_TIMEOUT)
        bootstrap = elastic.RendezvousStoreInfo(job.master.address, job.master.port)
        store = PrefixStore("agents", client)
        return elastic.RendezvousInfo(store, seat.number, job.spec.size, bootstrap)

    def num_nodes_waiting(self) -> int:
        """1 if the round is over. Spares do not count, as any number makes the agent restart."""
        return int(self._agent is not None and self._agent.round_is_over)

    def is_closed(self) -> bool:
        return self._agent is not None and self._agent.verdict is not None

    def set_closed(self) -> None:
        self._leave(False)

    def shutdown(self) -> bool:
        """Leave. torch calls this in a `finally`, so the exception shows how the workers did."""
        error = sys.exc_info()[1]
        self._leave(False if isinstance(error, ChildFailedError) else None if error else True)
        return True

    def _leave(self, succeeded: bool | None) -> None:
        atexit.unregister(self._leave)
        if self._agent and self._loop:
            self._loop.call(self._agent.leave(succeeded))
            self._loop.close()
            self._loop = None


class _StockPolicy:
    """Always restarts, until a stock agent reports that its own budget is spent."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def decide_restart(
        self, cause: Fault, counters: RestartCounters, round_lasted: float, **_: object
    ) -> RestartDecision:
        sentence = "No restart" if cause.fatal else "Restarting"
        return RestartDecision(not cause.fatal, sentence, counters)

    def may_try_again(self, error: Fault, counters: RestartCounters) -> bool:
        return False

    def excludes(self, fault: Fault) -> bool:
        return False


class _StockAgent:
    """Takes part in the gang on behalf of a stock agent. Runs on the handler's loop."""

    def __init__(self, request: JoinRequest) -> None:
        settings = request.settings
        self._request = request
        self._limits = Limits(
            node_lost=settings.node_lost or Limits.node_lost,
            join=settings.join_timeout or Limits.join,
            stop=math.inf,  # A stock agent may sit in torch's exit barrier for minutes.
            reuse_after=0,
        )
        self._round_store = TcpRoundStore(settings.ports)
        self._opened = contextlib.AsyncExitStack()
        self._opened.callback(self._round_store.close)
        self._member: Member | None = None
        self._background: asyncio.Task[None] | None = None
        self._round = 0
        self._replayed: Verdict | None = None

    @property
    def verdict(self) -> Verdict | None:
        return self._member.job.verdict if self._member and self._background else self._replayed

    @property
    def round_is_over(self) -> bool:
        if not (self._member and self._background):
            return False
        if self._background.done() or self._member.abandoned == self._round > 0:
            return True
        job = self._member.job
        return (job.phase, job.round) != ("running", self._round)

    async def next_round(self) -> tuple[Job, Seat] | Verdict:
        member = self._member or await self._join()
        if self._background is None:
            return self._replayed or Verdict(run="", succeeded=False, reason="it has left the job")
        member.has_workers = False  # The stock agent stops its workers before it asks.
        if self._round and not self.round_is_over:
            self._report_fault(member, fatal=False)
        work: Awaitable[Any] = self._until_seated(member)
        outcome: tuple[Job, Seat] | Verdict = await race(asyncio.shield(self._background), work)
        return outcome

    async def leave(self, succeeded: bool | None) -> None:
        """Report how the workers did, and leave. With None, the job goes on without this agent."""
        if (member := self._member) is None:
            return
        if self._background:
            await within(LEAVING_WAIT, self._report_result(member, succeeded))
            self._background.cancel()
            await asyncio.gather(self._background, return_exceptions=True)
            self._replayed, self._background = member.job.verdict, None
        await self._opened.aclose()

    async def _join(self) -> Member:
        request, enter = self._request, self._opened.enter_async_context
        port = await enter(AgentPort.open(request.settings.ports))
        participant = Participant(
            request,
            await enter(connect(request, port, self._limits.node_lost)),
            task=Task(role="", script="stock torchrun"),
            spec=JobSpec(
                size=request.size,
                workers_per_seat=0,
                version=VERSION,
                submission=request.settings.submission,
            ),
            policy=_StockPolicy(self._limits),
        )
        self._opened.push_async_callback(participant.leave)
        self._member = participant.member
        if ended := await participant.join():
            log.warning("%s", REPLAYED)
            self._replayed = ended.verdict
        else:
            self._background = asyncio.create_task(participant.run())
        return participant.member

    async def _until_seated(self, member: Member) -> tuple[Job, Seat] | Verdict:
        while True:
            job, seat = member.job, member.seat
            if job.verdict:
                return job.verdict
            if member.record.ready_for < job.live_round:
                member.mark_ready(job.live_round, await self._round_store.reserve())
            elif seat and job.phase == "running" and job.round > self._round:
                self._round, member.has_workers = job.round, True
                store = self._round_store
                await (store.serve() if seat.number == 0 else store.retire())
                return job, seat
            else:
                await member.changed.next()

    async def _report_result(self, member: Member, succeeded: bool | None) -> None:
        if succeeded is None or not member.seat or member.job.verdict:
            member.update_report(self._round, leaving=int(signal.SIGTERM))
            return await member.flush()
        if succeeded:
            member.update_report(self._round, finished=True)
        else:
            self._report_fault(member, fatal=True)
            member.mark_ready(self._round + 1, 0)
        return await member.changed.until(lambda: member.job.verdict)

    def _report_fault(self, member: Member, *, fatal: bool) -> None:
        if seat := member.seat:
            error = "its agent has no restarts left" if fatal else ""
            fault = seat.fault("crash").replace(fatal=fatal, error=error)
            member.update_report(self._round, fault=fault)
