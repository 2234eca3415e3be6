"""`ResilientAgent`: the agent behind torch's `ElasticAgent` interface."""

import logging
import os
import uuid
from dataclasses import replace

from torch.distributed.elastic.agent.server.api import (
    DEFAULT_ROLE,
    ElasticAgent,
    RunResult,
    WorkerGroup,
    WorkerSpec,
)
from torch.distributed.elastic.multiprocessing import LogsSpecs

from elastic_agent.launch.join_request import snapshot_address, with_key
from elastic_agent.launch.runner import AgentConfig, run_agent
from elastic_agent.platforms.detection import detect, detect_locally
from elastic_agent.platforms.plain import Platform
from elastic_agent.policy.model import RestartPolicy, overridden
from rendezvous.errors import RecreateError, UsageError
from rendezvous.handler import EtcdHandler
from rendezvous.settings import JoinRequest, Settings

log = logging.getLogger(__name__)


class ResilientAgent(ElasticAgent):
    """The agent as a torch `ElasticAgent`, for programs that launch workers without torchrun.

    Use it in place of torch's `LocalElasticAgent`. Create one on each node, spares included, and
    call `run`.

    Args:
        spec: The workers to run, as for `LocalElasticAgent`. For a job of several nodes, create its
            `rdzv_handler` from `RendezvousParameters(backend="etcd-v3", ...)`, which also sets the
            job's id and submission. A job of one node can use any of torch's handlers, and needs no
            etcd.
        logs_specs: Where the workers' output goes. The default is torch's `DefaultLogsSpecs()`.
        start_method: The `multiprocessing` start method, as for `LocalElasticAgent`.
        log_line_prefix_template: The prefix of the workers' log lines, as for `LocalElasticAgent`.
        restart_policy: The job's policy. The default is
            `RestartPolicy(max_restarts=spec.max_restarts)`.
        node_name: This node's name in reports and exclusions. The default is the variable
            `NODE_NAME`, or else the scheduler's name for the node, or else the host name.

    Raises:
        UsageError: The job has several nodes, and the handler's backend is not `etcd-v3`.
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
        policy = restart_policy or RestartPolicy(max_restarts=spec.max_restarts)
        platform, request = _platform_and_request(spec, node_name, policy)
        settings = request.settings
        self._config = AgentConfig(
            group=WorkerGroup(spec),
            request=replace(request, address=request.address or spec.local_addr),
            platform=platform,
            policy=overridden(policy, join=settings.join_timeout, node_lost=settings.node_lost),
            logs_specs=logs_specs,
            start_method=start_method,
            log_line_prefix_template=log_line_prefix_template,
        )

    def get_worker_group(self, role: str = DEFAULT_ROLE) -> WorkerGroup:
        """Return torch's `WorkerGroup` for this node, with the ranks of its latest round.

        Args:
            role: Ignored, because an agent runs only one role.
        """
        return self._config.group

    def run(self, role: str = DEFAULT_ROLE) -> RunResult:
        """Take part in the job, as a seated agent or as a spare, and block until the job has ended.

        Call this once, outside any asyncio event loop. Signals are handled only if you call it from
        the main thread. Your program chooses its own exit code from the result.

        Args:
            role: Ignored, because an agent runs only one role.

        Returns:
            The outcome of the whole job, as torch's `RunResult`. If the job failed or was stopped,
            `failures` has one entry, for the rank that was blamed (or rank 0), which may be on
            another node. After a success, `return_values` has the results of this node's workers.

        Raises:
            SignalException: The agent was stopped by a signal. This is torch's exception.
            UsageError: The configuration is invalid, or the job has refused this agent.
            UnreachableError: etcd did not answer in time.
            JobKeyError: This agent does not have the job's key.
            ExcludedError: This node is excluded from the job.
            RecreateError: The policy has asked for every agent to be re-created.
        """
        return run_agent(self._config)


def _platform_and_request(
    spec: WorkerSpec, node_name: str | None, policy: RestartPolicy
) -> tuple[Platform, JoinRequest]:
    """Return the platform and the request. The job's id and submission stay the handler's."""
    handler = spec.rdzv_handler
    if isinstance(handler, EtcdHandler):
        platform = _detect()
        platform.configure(lambda: policy)
        node = platform.node_name(node_name or os.environ.get("PET_NODE_NAME"))
        return platform, replace(
            handler.request,
            # Creating the handler did not ask Kubernetes, which may have a key for this job.
            settings=with_key(handler.request.settings, platform),
            node=node,
            failure_domain=platform.failure_domain(os.environ.get("PET_FAILURE_DOMAIN")),
            snapshot_address=snapshot_address(os.environ.get("PET_SNAPSHOT_INTERFACE")),
            handle=platform.handle,
            starter=platform.starter,
        )

    # torch's dynamic handlers have `settings.max_nodes`, and its static one has `world_size`.
    size = getattr(getattr(handler, "settings", None), "max_nodes", None)
    if handler is not None and (size or getattr(handler, "world_size", None)) != 1:
        raise UsageError(
            f"a job of several nodes needs etcd, and this handler is {handler.get_backend()!r}. "
            'Make one with RendezvousParameters(backend="etcd-v3", ...).'
        )
    job_id = handler.get_run_id() if handler else str(uuid.uuid4())
    platform = detect_locally(os.environ)
    return platform, JoinRequest(Settings(job_id), size=1, node=platform.node_name(node_name))


def _detect() -> Platform:
    try:
        return detect(os.environ, any_pod=False)
    except RecreateError as error:  # This agent does not need the job's UID, so it can go on.
        log.warning("%s This agent cannot move pods off a bad node.", error)
        return detect_locally(os.environ)
