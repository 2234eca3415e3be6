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

from elastic_agent.launch.join_request import with_key
from elastic_agent.launch.runner import AgentConfig, run_agent
from elastic_agent.platforms.detection import detect, detect_locally
from elastic_agent.platforms.plain import Platform
from elastic_agent.policy.model import RestartPolicy, overridden
from rendezvous.errors import RecreateError, UsageError
from rendezvous.handler import EtcdHandler
from rendezvous.settings import JoinRequest, Settings

log = logging.getLogger(__name__)


class ResilientAgent(ElasticAgent):
    """Keeps one node's workers running as part of a gang of fixed size.

    Args:
        spec: As for torch's `LocalElasticAgent`. Its `rdzv_handler` is one of the backend
            "etcd-v3", or any of torch's own for a job of one node, which needs no etcd.
        logs_specs, start_method, log_line_prefix_template: As for `LocalElasticAgent`.
        restart_policy: By default, the default policy with `spec.max_restarts`.
        node_name: By default `NODE_NAME`, the scheduler's name for the node, or the host name.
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
        return self._config.group

    def run(self, role: str = DEFAULT_ROLE) -> RunResult:
        """Take part until the job has its verdict, and return that verdict, even as a spare.

        `failures` holds the cause of a failed job, on whichever node. Raises torch's
        `SignalException` after a signal, and `ValueError` if the job refuses this agent.
        Call it from the main thread for signals to be handled, and from outside any event loop.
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
