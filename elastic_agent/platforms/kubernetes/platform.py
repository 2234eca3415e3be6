"""An agent in a pod, and in a pod that is a replica of a PyTorchJob."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterable, Mapping

from elastic_agent.platforms.kubernetes import advice
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.platforms.kubernetes.provider import KubernetesProvider
from elastic_agent.platforms.plain import EXIT_EXCLUDED, EXIT_RECREATE, Platform
from elastic_agent.policy.model import RestartPolicy
from rendezvous.arbiter.dispatch import Provider
from rendezvous.errors import RecordError, UnreachableError
from rendezvous.records import Job
from rendezvous.settings import Settings
from rendezvous.store import RefusedError, StoreError

log = logging.getLogger(__name__)

# A pod that exits is re-created at once, so one that cannot work would come back in a tight loop.
LEAST_LIFETIME = 10.0


class Kubernetes(Platform):
    """A pod of a workload that we do not know."""

    def __init__(self, environ: Mapping[str, str], pod: Pod) -> None:
        super().__init__(environ)
        self.pod, self.handle = pod, pod.handle

    def is_this_host(self, host: str) -> bool:
        return self.pod.name == host.partition(".")[0] or super().is_this_host(host)

    def least_lifetime(self, exit_code: int) -> float:
        return LEAST_LIFETIME if exit_code in (EXIT_EXCLUDED, EXIT_RECREATE) else 0.0

    def _default_node_name(self) -> str:
        if self.pod.node:
            return self.pod.node
        log.warning("%s", advice.NODE_NAME)
        # A pod's name is reused, and an exclusion must not pass on to the pod that replaces it.
        return f"{self.pod.name}/{secrets.token_hex(3)}"


class PyTorchJob(Kubernetes):
    default_provider = "kubernetes"
    may_start_spares = True

    def __init__(self, environ: Mapping[str, str], pod: Pod) -> None:
        super().__init__(environ, pod)
        self.job_id, self.submission = f"{pod.api.namespace}/{pod.job}", pod.job_uid

    def provider(self, policy: RestartPolicy, settings: Settings) -> Provider | None:
        if self.provider_name(policy) == "kubernetes":
            return KubernetesProvider(self.pod)
        return super().provider(policy, settings)

    def advice(self, size: int, policy: RestartPolicy) -> Iterable[str]:
        moves_pods = self.provider_name(policy) == "kubernetes"
        return advice.for_job(self.pod, size, policy.timeouts.stop_grace, moves_pods=moves_pods)

    def exit_code(self, error: Exception, settings: Settings | None) -> int:
        """The operator fails the whole job when a replica exits below 128.

        One replica's trouble must not do that to a job that has started, so it is re-created.
        """
        code = super().exit_code(error, settings)
        if code >= 128 or settings is None:
            return code
        if isinstance(error, UnreachableError) or asyncio.run(_has_started(settings)):
            return EXIT_RECREATE
        return code


async def _has_started(settings: Settings) -> bool:
    """Whether this submission has started a round. If that cannot be told, assume that it has."""
    key = settings.keys.job
    with contextlib.closing(settings.open_store()) as store:
        try:
            job = (await store.read(key)).get(key, Job)
        except RefusedError:
            return False
        except RecordError:
            return True
        except StoreError:
            # An embedded etcd that does not answer has most likely never been started.
            return not settings.is_embedded
    return bool(job and job.tasks and job.terms.submission == settings.submission)
