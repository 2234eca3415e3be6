"""Providers: how a job gets a new node when its spares are not enough.

`rendezvous.supply` decides what to ask for, and the arbiter's `serve_requests` asks.
"""

from elastic_agent.platforms.command import CommandProvider
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.platforms.kubernetes.provider import KubernetesProvider
from elastic_agent.policy.fields import ProviderName
from elastic_agent.policy.model import RestartPolicy
from rendezvous.arbiter.dispatch import Provider
from rendezvous.errors import UsageError
from rendezvous.settings import JoinRequest


def name_of(policy: RestartPolicy, pod: Pod | None) -> ProviderName:
    placement = policy.placement
    if placement.command:
        return "command"
    return placement.provider or ("kubernetes" if pod and pod.job else "spares")


def choose(
    policy: RestartPolicy, request: JoinRequest, pod: Pod | None
) -> tuple[ProviderName, Provider | None]:
    name = name_of(policy, pod)
    if name == "command":
        return name, CommandProvider(policy.placement.command, request.settings)
    if name == "spares":
        return name, None
    if not (pod and pod.job):
        raise UsageError(
            "the policy's provider is kubernetes, and this is not a pod of a PyTorchJob. Write "
            "'provider: auto', or in such a pod set POD_NAME from the field metadata.name."
        )
    return name, KubernetesProvider(pod)
