"""Puts an agent together from its real parts, and runs it."""

import contextlib
import logging
import os
import signal
from dataclasses import dataclass
from functools import partial

from elastic_agent import platforms
from elastic_agent.agent.agent import Agent
from elastic_agent.agent.lifecycle import AgentResult, Lifecycle
from elastic_agent.agent.signals import signals_to
from elastic_agent.diagnosis.node_check import LocalNodeChecker
from elastic_agent.embedded_etcd.supervisor import hosting
from elastic_agent.monitor.probes import SocketProbes
from elastic_agent.monitor.progress import ProgressMonitor
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.policy.judge import PolicyJudge
from elastic_agent.policy.model import RestartPolicy, check_commands
from elastic_agent.process import open_files
from elastic_agent.process.orphans import reaping_as_init
from elastic_agent.reporting.job_log import log_job
from elastic_agent.reporting.notifier import notify
from elastic_agent.workers import Launcher
from elastic_agent.workers.warm.warmer import Warmer
from rendezvous.arbiter.arbiter import ArbiterTask
from rendezvous.arbiter.dispatch import deliver_events, serve_requests
from rendezvous.arbiter.election import Candidate
from rendezvous.core.timing import Timing
from rendezvous.errors import UsageError
from rendezvous.liveness.beacon import TcpBeacon
from rendezvous.member.joining import Joining
from rendezvous.member.member import Member
from rendezvous.member.round_store import TcpRoundStore
from rendezvous.records import Task, Terms
from rendezvous.settings import JoinRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    request: JoinRequest
    terms: Terms
    task: Task
    policy: RestartPolicy
    launcher: Launcher
    stop_signals: set[signal.Signals]
    warmer: Warmer | None = None
    pod: Pod | None = None


async def run_agent(parts: Parts) -> AgentResult:
    _check(parts.policy, parts.request)
    with open_files.raised():
        async with hosting(parts.request):
            while (result := await _join_and_run(parts)).rejoins:
                log.warning("the run that etcd had lost has been put back. This agent joins it.")
            return result


async def _join_and_run(parts: Parts) -> AgentResult:
    request, policy, settings = parts.request, parts.policy, parts.request.settings
    me = request.presence(parts.task)
    # Nothing re-creates an agent under Slurm, and srun may end the whole step when one exits.
    idles = "SLURM_JOB_ID" in os.environ and bool(settings.endpoints)
    provider_name, provider = platforms.choose(policy, request, parts.pod)
    arbiter_tasks: list[ArbiterTask] = [partial(serve_requests, provider)] if provider else []
    if policy.notify:
        arbiter_tasks.append(
            partial(deliver_events, partial(notify, policy.notify, settings.job_id))
        )

    timing = Timing(request.size, policy.timeouts.node_lost)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(settings.open_store(timing.call_timeout)))
        round_store = stack.enter_context(contextlib.closing(TcpRoundStore(request.store_port)))
        checker = stack.enter_context(contextlib.closing(LocalNodeChecker(policy)))
        probes = SocketProbes()
        await stack.enter_context(contextlib.closing(probes.server)).open()
        beacon = None
        if settings.endpoints:
            beacon = stack.enter_context(contextlib.closing(TcpBeacon(me.agent)))
            await beacon.open()
            me = me.replace(beacon_port=beacon.port)

        member = Member(store, settings.keys, me, timing)
        agent = Agent(
            *(member, policy, parts.launcher, round_store, checker),
            ProgressMonitor(member, probes, policy.timeouts.hang),
            idles_when_excluded=idles,
            has_peers=bool(settings.endpoints),
        )
        stack.enter_context(signals_to(agent, parts.stop_signals))
        stack.enter_context(reaping_as_init())
        return await Lifecycle(
            member,
            Joining(member, parts.terms, settings.connect_timeout, even_if_excluded=idles),
            Candidate(member, PolicyJudge(policy, provider_name), beacon, arbiter_tasks),
            agent,
            [log_job, *([partial(parts.warmer.run, probes)] if parts.warmer else [])],
            notifies=bool(policy.notify),
            has_provider=provider is not None,
        ).run()


def _check(policy: RestartPolicy, request: JoinRequest) -> None:
    check_commands(policy)
    recreates = any(rule.action == "recreate_all" for rule in policy.rules)
    if recreates and (request.settings.is_child or not request.settings.endpoints):
        raise UsageError(
            "the policy's action recreate_all ends every agent, so the job's record needs an etcd "
            "outside them. Pass --rdzv-backend etcd --rdzv-endpoint HOST:2379, or use restart."
        )
