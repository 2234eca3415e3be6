"""An agent in a pod, and in a pod of a PyTorchJob, TrainJob, JobSet or indexed Job."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace

from elastic_agent.platforms.kubernetes import advice, job_key, names
from elastic_agent.platforms.kubernetes.pod import Pod, is_indexed, looks_like_a_replica
from elastic_agent.platforms.kubernetes.provider import KubernetesProvider
from elastic_agent.platforms.kubernetes.scheduler import KubernetesScheduler
from elastic_agent.platforms.kubernetes.workload import PYTORCH_JOB
from elastic_agent.platforms.plain import EXIT_EXCLUDED, EXIT_RECREATE, Platform
from elastic_agent.platforms.scheduler import Scheduler
from elastic_agent.policy.model import RestartPolicy
from rendezvous.arbiter.dispatch import Provider
from rendezvous.errors import (
    ProviderError,
    RecordError,
    RecreateError,
    UnreachableError,
    UsageError,
)
from rendezvous.job_key import JobKey
from rendezvous.records.job import Job
from rendezvous.settings import JoinRequest, Settings
from rendezvous.store import ForeignServerError, RefusedError, StoreError

log = logging.getLogger(__name__)

# A pod that exits is re-created at once, so one that cannot work would come back in a tight loop.
LEAST_LIFETIME = 10.0


class Kubernetes(Platform):
    """A pod of a workload that we do not know."""

    def __init__(self, environ: Mapping[str, str], pod: Pod) -> None:
        super().__init__(environ)
        self.pod, self.handle, self.starter = pod, pod.handle, pod.handle or pod.name

    def job_key(self, *, is_needed: bool) -> JobKey:
        try:
            return job_key.read_or_make(self.pod)
        except RecreateError as error:
            if is_needed:
                raise
            log.warning("%s This agent goes on, but cannot exchange snapshots.", error)
            return JobKey(advice=f"This pod {error}".rstrip("."))
        except job_key.NoAccessError as error:
            fix = f"This pod cannot get a key from Kubernetes: {error}. {job_key.HOW_TO_MOUNT}"
        if key := super().job_key(is_needed=is_needed):  # The pods may share a home folder.
            return replace(key, advice=fix)
        if is_needed:
            raise UsageError(f"the job's agents need a key, and no file can hold one. {fix}.")
        return JobKey(advice=fix)

    def is_this_host(self, host: str) -> bool:
        return self.pod.hostname == host.partition(".")[0] or super().is_this_host(host)

    def peer_names(self, first: str) -> list[str]:
        return names.peers_of(first)

    def advice(self, size: int, policy: RestartPolicy) -> Iterable[str]:
        is_blind = is_indexed(self._environ) and self.pod.problem
        return [advice.for_unknown_job(self.pod)] if is_blind else []

    def exit_code(self, error: Exception, settings: Settings | None) -> int:
        """A pod that lacks the key because the API server did not answer must not fail its job."""
        may_get_key = is_indexed(self._environ) and self.pod.is_problem_transient
        if may_get_key and job_key.HOW_TO_MOUNT in str(error):
            return EXIT_RECREATE
        return super().exit_code(error, settings)

    def least_lifetime(self, exit_code: int) -> float:
        return LEAST_LIFETIME if exit_code in (EXIT_EXCLUDED, EXIT_RECREATE) else 0.0

    def _default_node_name(self) -> str:
        if self.pod.node:
            return self.pod.node
        log.warning("%s", advice.NODE_NAME)
        # A pod's name is reused, and an exclusion must not pass on to the pod that replaces it.
        return f"{self.pod.name}/{secrets.token_hex(3)}"


class KubernetesJob(Kubernetes):
    """A pod that a controller makes again, and that we can steer."""

    default_provider = "kubernetes"

    def __init__(self, environ: Mapping[str, str], pod: Pod) -> None:
        super().__init__(environ, pod)
        assert pod.job
        self.job_id, self.submission = f"{pod.api.namespace}/{pod.job.name}", pod.job.uid
        self.may_start_spares = pod.job.kind is PYTORCH_JOB or looks_like_a_replica(environ)

    def provider(self, policy: RestartPolicy, request: JoinRequest) -> Provider | None:
        if self.provider_name(policy) == "kubernetes":
            return KubernetesProvider(self.pod, request.settings.job_id)
        return super().provider(policy, request)

    def scheduler(self, settings: Settings) -> Scheduler | None:
        is_of_use = self.pod.manifest and settings.endpoints
        return KubernetesScheduler(self.pod, settings.job_id) if is_of_use else None

    def advice(self, size: int, policy: RestartPolicy) -> Iterable[str]:
        moves_pods = self.provider_name(policy) == "kubernetes"
        return advice.for_job(self.pod, size, policy.timeouts.stop_grace, moves_pods=moves_pods)

    def exit_code(self, error: Exception, settings: Settings | None) -> int:
        """An exit below 128 fails the whole job, by the operator's rule or a podFailurePolicy.

        One replica's trouble must not do that to a job that has started, so it is re-created.
        """
        code = super().exit_code(error, settings)
        if code >= 128 or settings is None:
            return code
        if isinstance(error, UnreachableError) or asyncio.run(self._has_started(settings)):
            return EXIT_RECREATE
        return code

    async def _has_started(self, settings: Settings) -> bool:
        """Whether this submission has started a round. If that cannot be told, it may have."""
        key, endpoints = settings.keys.job, settings.all_endpoints
        with contextlib.closing(replace(settings, endpoints=endpoints).open_store()) as store:
            try:
                job = (await store.read(key)).get(key, Job)
            except (RefusedError, ForeignServerError):
                return False
            except RecordError:
                return True
            except StoreError:
                if not settings.is_embedded:
                    return True
                job = await self._copied_job(settings)
        return bool(job and job.layout.tasks and job.spec.submission == settings.submission)

    async def _copied_job(self, settings: Settings) -> Job | None:
        with contextlib.suppress(ProviderError):
            if (scheduler := self.scheduler(settings)) and (copy := await scheduler.load_copy()):
                return copy.job
        return None
