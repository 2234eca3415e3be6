"""Puts an agent together from its real parts, and runs it."""

import contextlib
import os
import shutil
import signal
from collections.abc import Sequence
from functools import partial

from elastic_agent.agent import Agent
from elastic_agent.examiner import NodeExaminer
from elastic_agent.lifecycle import Departure, Duty, Lifecycle
from elastic_agent.narrator import narrate
from elastic_agent.notifier import notify
from elastic_agent.policy.judge import PolicyJudge
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.signals import signals_to
from elastic_agent.workers import Launcher
from rendezvous.beacon import TcpBeacon
from rendezvous.election import Candidate
from rendezvous.errors import UsageError
from rendezvous.joining import Joining
from rendezvous.master import TcpStoreHost
from rendezvous.member import Member
from rendezvous.records import Task, Terms
from rendezvous.settings import Ticket


async def run_agent(
    ticket: Ticket,
    terms: Terms,
    task: Task,
    policy: RestartPolicy,
    launcher: Launcher,
    stop_signals: set[signal.Signals],
    duties: Sequence[Duty] = (),
) -> Departure:
    _check_commands(policy)
    settings, me = ticket.settings, ticket.presence(task)
    # Nothing re-creates an agent under Slurm, and srun may end the whole step when one exits.
    idles = "SLURM_JOB_ID" in os.environ and bool(settings.endpoints)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(settings.open_store()))
        host = stack.enter_context(contextlib.closing(TcpStoreHost(ticket.store_port)))
        examiner = stack.enter_context(contextlib.closing(NodeExaminer(policy)))
        beacon = None
        if settings.endpoints:
            beacon = stack.enter_context(contextlib.closing(TcpBeacon(me.agent)))
            await beacon.open()
            me = me.but(beacon_port=beacon.port)

        member = Member(store, settings.keys, me, policy.timeouts.node_lost)
        joining = Joining(member, terms, settings.connect_timeout, even_if_excluded=idles)
        notifier = partial(notify, policy.notify, settings.job_id) if policy.notify else None
        candidate = Candidate(member, PolicyJudge(policy), beacon, notifier)
        agent = Agent(member, policy, launcher, host, examiner, idles_when_excluded=idles)
        stack.enter_context(signals_to(agent, stop_signals))
        return await Lifecycle(
            member, joining, candidate, agent, [narrate, *duties], notifies=bool(notifier)
        ).run()


def _check_commands(policy: RestartPolicy) -> None:
    for key, argv in (("health_check", policy.health_check), ("notify", policy.notify)):
        if argv and not shutil.which(argv[0]):
            raise UsageError(
                f"the policy's {key} runs {argv[0]!r}, which is not an executable file here. "
                "Give its full path or put it on PATH, and check its permissions."
            )
