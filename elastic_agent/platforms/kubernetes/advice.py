"""What a PyTorchJob's manifest lacks for recovery to work, with the change that mends it."""

from collections.abc import Iterator

from elastic_agent.platforms.kubernetes.api import ApiError, Json
from elastic_agent.platforms.kubernetes.pod import Pod

NODE_NAME = (
    "this pod does not know its node, so a bad node cannot be kept out: only this pod can. Add to "
    "its container's env: {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}"
)


def for_job(pod: Pod, size: int, stop_grace: float, *, moves_pods: bool) -> Iterator[str]:
    """`moves_pods` says whether the provider `kubernetes` is in use. This blocks."""
    assert pod.job
    if pod.problem:
        yield (
            f"the job's UID is unknown, so a re-submitted job may resume this run: {pod.problem}. "
            f"The Role needs these rules: {', '.join(_rule(*need) for need in _needs(pod.job))}"
        )
        yield _NO_REPLACEMENT
        return
    try:
        lacking = [need for need in _needs(pod.job) if moves_pods and not pod.api.may(*need)]
        for need in lacking:
            yield f"pods cannot be moved off a bad node. Add to their Role's rules: {_rule(*need)}"
        replicas = pod.api.job(pod.job)["spec"]["pytorchReplicaSpecs"]
    except ApiError as error:
        yield f"the PyTorchJob could not be checked: {error}."
        return
    for kind, replica in replicas.items():
        yield from _about(f"spec.pytorchReplicaSpecs.{kind}", replica, stop_grace)
    has_spares = sum(replica.get("replicas", 1) for replica in replicas.values()) > size
    is_pinned = all(_is_pinned(replica["template"]["spec"]) for replica in replicas.values())
    if not has_spares and (lacking or is_pinned or not moves_pods):
        yield _NO_REPLACEMENT


_NO_REPLACEMENT = (
    "no replacement node may ever come. Have more replicas than --nnodes, or let the provider "
    "kubernetes move pods that are not pinned to a node."
)


def _about(where: str, replica: Json, stop_grace: float) -> Iterator[str]:
    if (policy := replica.get("restartPolicy", "OnFailure")) != "ExitCode":
        yield (
            f"with restartPolicy {policy}, a pod that fails is not re-created on another node. "
            f"Set {where}.restartPolicy: ExitCode"
        )
    if (grace := replica["template"]["spec"].get("terminationGracePeriodSeconds", 30)) < stop_grace:
        yield (
            f"a pod is killed {grace} s after it is told to stop, before its workers' stop_grace "
            f"ends. Set {where}.template.spec.terminationGracePeriodSeconds above {stop_grace:g}"
        )


def _is_pinned(spec: Json) -> bool:
    return "nodeName" in spec or "kubernetes.io/hostname" in spec.get("nodeSelector", ())


def _needs(job: str) -> list[tuple[str, str, str, str]]:
    return [
        *((verb, "", "pods", "") for verb in ("get", "list", "delete")),
        *((verb, "kubeflow.org", "pytorchjobs", job) for verb in ("get", "patch")),
    ]


def _rule(verb: str, group: str, resource: str, name: str) -> str:
    names = f", resourceNames: [{name}]" if name else ""
    return f'{{apiGroups: ["{group}"], resources: [{resource}]{names}, verbs: [{verb}]}}'
