"""Finds out which platform this agent is on."""

from collections.abc import Mapping

from elastic_agent.platforms.kubernetes.platform import Kubernetes, KubernetesJob
from elastic_agent.platforms.kubernetes.pod import is_in_a_pod, looks_like_a_replica, this_pod
from elastic_agent.platforms.plain import Platform
from elastic_agent.platforms.slurm.platform import Slurm, SlurmTask
from elastic_agent.platforms.slurm.step import JobStep


def detect(environ: Mapping[str, str], *, any_pod: bool = True) -> Platform:
    """Return the platform. In a pod, this asks the API server.

    Raises `RecreateError` if a training job's replica cannot reach that server. Without `any_pod`,
    other pods are not looked up.
    """
    platform = detect_locally(environ)
    # Slurm may itself run on Kubernetes. The job's nodes are then managed by Slurm.
    may_be_scheduled = any_pod and not isinstance(platform, Slurm)
    if not (is_in_a_pod(environ) and (may_be_scheduled or looks_like_a_replica(environ))):
        return platform
    pod = this_pod(environ)
    return KubernetesJob(environ, pod) if pod.job else Kubernetes(environ, pod)


def detect_locally(environ: Mapping[str, str]) -> Platform:
    """Detect the platform from the environment alone. A pod counts as a plain machine."""
    if not environ.get("SLURM_JOB_ID"):
        return Platform(environ)
    return SlurmTask(environ, step) if (step := JobStep.read(environ)) else Slurm(environ)
