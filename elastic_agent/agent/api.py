"""`ResilientAgent`: the agent behind torch's `ElasticAgent` interface."""

import asyncio
import hashlib
import logging
import os
import signal
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    DEFAULT_ROLE,
    ElasticAgent,
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from elastic_agent.agent.agent import Recreate, Signalled
from elastic_agent.agent.assembly import Parts, run_agent
from elastic_agent.agent.lifecycle import AgentResult
from elastic_agent.agent.signals import STOCK_DEFAULT, stop_signals
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.policy.model import RestartPolicy, overridden, summary
from elastic_agent.reporting import report
from elastic_agent.workers import Assignment, Ending, Launcher, Workers
from elastic_agent.workers.launcher import ProcessLauncher
from elastic_agent.workers.survivors import Survivors
from elastic_agent.workers.warm.warmer import Warmer
from rendezvous import settings
from rendezvous.errors import ExcludedError, RecreateError, UsageError
from rendezvous.handler import EtcdHandler
from rendezvous.records import Exclusion, Job, Task, Terms
from rendezvous.settings import JoinRequest, Settings, name_text
from rendezvous.util.text import signal_name


class ResilientAgent(ElasticAgent):
    """Keeps one node's workers running as part of a gang of fixed size.

    Args:
        spec: As for torch's `LocalElasticAgent`. Its `rdzv_handler` is one of the backend
            "etcd-v3", or any of torch's own for a job of one node, which needs no etcd.
        logs_specs, start_method, log_line_prefix_template: As for `LocalElasticAgent`.
        restart_policy: By default, the default policy with `spec.max_restarts`.
        node_name: By default `NODE_NAME`, `SLURMD_NODENAME`, or the host name.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        logs_specs: LogsSpecs | None = None,
        start_method: str = "spawn",
        *,
        log_line_prefix_template: str | None = None,
        restart_policy: RestartPolicy | None = None,
        node_name: str | None = None,
    ) -> None:
        request = _request(spec)
        if node_name:
            request = replace(request, node=settings.node_name(node_name, os.environ))
        self._request = replace(request, address=request.address or spec.local_addr)
        self._policy = overridden(
            restart_policy or RestartPolicy(max_restarts=spec.max_restarts),
            join=request.settings.join_timeout,
            node_lost=request.settings.node_lost,
        )
        self._group = WorkerGroup(spec)
        self._logs_specs = logs_specs
        self._start_method = start_method
        self._prefix_template = log_line_prefix_template
        self._pod: Pod | None = None  # `launch` sets it

    def get_worker_group(self, role: str = DEFAULT_ROLE) -> WorkerGroup:
        return self._group

    def run(self, role: str = DEFAULT_ROLE) -> RunResult:
        """Take part until the job has its verdict, and return that. A spare does so too.

        `failures` holds the cause of a failed job, wherever it was. Raises torch's
        `SignalException` after a signal, and `ValueError` if the job will not have this agent.
        Call it from the main thread for signals to be handled, and from outside any event loop.
        """
        spec, request = self._group.spec, self._request
        task, command = _task(spec)
        terms = Terms(
            size=request.size,
            workers_per_seat=spec.local_world_size,
            submission=request.settings.submission,
            command=command,
            policy=summary(self._policy),
        )
        signals = stop_signals(os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", STOCK_DEFAULT))
        warmer = Warmer(spec) if self._policy.warm_start else None
        launcher = ProcessLauncher(
            spec,
            self._logs_specs or DefaultLogsSpecs(),
            start_method=self._start_method,
            log_line_prefix_template=self._prefix_template,
            warmer=warmer,
        )
        try:
            updater = _GroupUpdater(Survivors(launcher), self._group)
            parts = Parts(request, terms, task, self._policy, updater, signals, warmer, self._pod)
            ended = asyncio.run(run_agent(parts))
            result = self._conclude(ended)
            if ended.job and ended.job.restarts == updater.restarts and not result.failures:
                result.return_values = launcher.return_values
            return result
        finally:
            launcher.close()

    def _conclude(self, result: AgentResult) -> RunResult:
        outcome, job, group = result.outcome, result.job, self._group
        group.state = WorkerState.STOPPED
        if isinstance(outcome, Signalled):
            message = f"this agent was stopped by {signal_name(outcome.signal)}."
            raise SignalException(message, signal.Signals(outcome.signal))
        if isinstance(outcome, Exclusion):
            raise ExcludedError(outcome.explained(self._request.settings.job_id))
        if isinstance(outcome, Recreate):
            raise RecreateError(f"{outcome.reason}. This agent exits, to be re-created.")
        assert job
        level = logging.INFO if outcome.succeeded else logging.ERROR
        report.publish(report.final_report(job, result.events), level=level)
        group.state = WorkerState.SUCCEEDED if outcome.succeeded else WorkerState.FAILED
        return RunResult(group.state, failures={} if outcome.succeeded else _failures(job))


class _GroupUpdater:
    """A launcher that keeps torch's `WorkerGroup` up to date."""

    def __init__(self, launcher: Launcher, group: WorkerGroup) -> None:
        self._launcher, self._group = launcher, group
        self.restarts: int | None = None  # of the last round that it started

    async def start(self, assignment: Assignment, on_ending: Callable[[Ending], None]) -> Workers:
        group: Any = self._group  # torch leaves its fields untyped
        each = group.spec.local_world_size
        self.restarts = assignment.restarts
        group.group_rank, group.group_world_size = assignment.seat, assignment.size
        group.master_addr, group.master_port = assignment.master.address, assignment.master.port
        for worker in group.workers:
            worker.global_rank = assignment.seat * each + worker.local_rank
            worker.role_rank = assignment.role_index * each + worker.local_rank
            worker.world_size = assignment.size * each
            worker.role_world_size = assignment.role_size * each
        group.state = WorkerState.HEALTHY
        return await self._launcher.start(assignment, on_ending)

    async def stop_parked(self) -> None:
        await self._launcher.stop_parked()


def _request(spec: WorkerSpec) -> JoinRequest:
    handler = spec.rdzv_handler
    if isinstance(handler, EtcdHandler):
        return handler.request
    # torch's dynamic handlers have the first, and its static one has the second.
    size = getattr(getattr(handler, "settings", None), "max_nodes", None)
    if handler is not None and (size or getattr(handler, "world_size", None)) != 1:
        raise UsageError(
            f"a job of several nodes needs etcd, and this handler is {handler.get_backend()!r}. "
            'Make one with RendezvousParameters(backend="etcd-v3", ...).'
        )
    job_id = handler.get_run_id() if handler else str(uuid.uuid4())
    return JoinRequest(Settings(job_id), 1, settings.node_name(None, os.environ))


def _task(spec: WorkerSpec) -> tuple[Task, str]:
    """Return the task, and a digest of the command. Neither depends on where Python is."""
    words = [str(a) if isinstance(a, str | int | float) else type(a).__name__ for a in spec.args]
    name = spec.get_entrypoint_name()
    if words[:1] == ["-u"] or name == "run_script_path":
        name = next((word for word in words if word not in ("-u", "-m")), name)
    script = name_text("the script's name", os.path.basename(name.rstrip("/"))[-255:])
    digest = hashlib.sha256(ascii([script, *words]).encode()).hexdigest()[:32]
    return Task(role=name_text("--role", spec.role), script=script), digest


def _failures(job: Job) -> dict[int, ProcessFailure]:
    cause, each = job.cause, job.terms.workers_per_seat
    rank = 0 if cause is None else cause.seat * each if cause.rank is None else cause.rank
    code = 1 if cause is None else -cause.signal if cause.signal else cause.exit_code or 1
    failure = ProcessFailure(local_rank=rank % each, pid=0, exitcode=1, error_file="")
    failure.exitcode = code  # Afterwards, as the constructor knows only the signals with a name.
    failure.message = "\n".join(report.final_report(job, ()))
    return {rank: failure}
