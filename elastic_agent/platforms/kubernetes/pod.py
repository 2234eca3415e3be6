"""Which pod this agent is in, if it is in one."""

import contextlib
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import tenacity

from elastic_agent.platforms.kubernetes.api import Api, ApiError, Json
from rendezvous.errors import RecreateError

LOOK_UP_WAIT = 30.0

_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REPLICA = re.compile(r"(.+)-(master|worker)-[0-9]+")  # how the operator names pods


@dataclass(frozen=True)
class Pod:
    name: str
    api: Api
    job: str | None = None  # the PyTorchJob's name
    # These are known if the pod may read itself. If not, `problem` says why.
    uid: str | None = None
    node: str | None = None
    job_uid: str | None = None
    problem: str | None = None

    @property
    def handle(self) -> str:
        return f"{self.name}/{self.uid}" if self.uid else ""


def is_in_a_pod(environ: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environ


def looks_like_a_replica(environ: Mapping[str, str]) -> bool:
    return _replica_name(environ) is not None


def this_pod(environ: Mapping[str, str]) -> Pod:
    """Look this agent's pod up in the API server. This blocks."""
    name, replica = _pod_name(environ), _replica_name(environ)
    pod = Pod(name, Api(_namespace(environ)), job=replica[1] if replica else None)
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.2, max=5),
        stop=tenacity.stop_after_delay(LOOK_UP_WAIT if replica else 0),
        reraise=True,
    )
    try:
        found = attempts(pod.api.pod, name)
    except ApiError as error:
        # Its peers may know the job's UID, and would refuse an agent that does not.
        if error.is_transient and replica:
            raise RecreateError(f"{error}.") from None
        return replace(pod, problem=str(error))
    owners = found["metadata"].get("ownerReferences", ())
    owner: Json = next((owner for owner in owners if owner["kind"] == "PyTorchJob"), {})
    return replace(
        pod,
        job=owner.get("name"),
        uid=found["metadata"]["uid"],
        node=found["spec"].get("nodeName"),
        job_uid=owner.get("uid"),
    )


def _pod_name(environ: Mapping[str, str]) -> str:
    return environ.get("POD_NAME") or environ.get("HOSTNAME") or socket.gethostname()


def _replica_name(environ: Mapping[str, str]) -> re.Match[str] | None:
    return _REPLICA.fullmatch(_pod_name(environ)) if "PET_NNODES" in environ else None


def _namespace(environ: Mapping[str, str]) -> str:
    with contextlib.suppress(OSError):
        return environ.get("POD_NAMESPACE") or _NAMESPACE.read_text().strip()
    return "default"
