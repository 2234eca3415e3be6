"""The few calls that we make to Kubernetes, in plain JSON. Each blocks, for a bounded time."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import tenacity

from elastic_agent.platforms.kubernetes.workload import Workload
from rendezvous.errors import ProviderError

Json = dict[str, Any]

_JOB_TRACKING = "batch.kubernetes.io/job-tracking"
_TIMEOUT = (10, 10)  # to connect and to read; releases 29 to 35 of the client ignore a float
NO_ANSWER = 599


def _message(body: str | bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])
    return "403 Forbidden"


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


class ApiError(ProviderError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, `NO_ANSWER`, or 0 if no request was sent

    @property
    def is_transient(self) -> bool:
        return self.status in (409, 429) or self.status >= 500


def retrying(timeout: float) -> tenacity.Retrying:
    """Return a wrapper that retries after a transient `ApiError`, for up to `timeout` seconds."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.2, max=5),
        stop=tenacity.stop_after_delay(timeout),
        reraise=True,
    )


@contextlib.contextmanager
def unless_changed() -> Iterator[None]:
    """End the block quietly if its object is gone, or somebody else has made or replaced it."""
    try:
        yield
    except ApiError as error:
        if error.status not in (404, 409):
            raise


class Api:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def pod(self, name: str) -> Json:
        return self._call("get pods", self._core.read_namespaced_pod, name, self.namespace)

    def pods(self, selector: str) -> list[Json]:
        method = self._core.list_namespaced_pod
        found = self._call("list pods", method, self.namespace, label_selector=selector)
        return list(found["items"])

    def create_pod(self, pod: Json) -> None:
        with unless_changed():
            self._call("create pods", self._core.create_namespaced_pod, self.namespace, pod)

    def delete_pod(self, name: str, uid: str) -> None:
        """Delete the pod without grace, if it exists. The UID must match, as names are reused."""
        core, namespace = self._core, self.namespace
        body = {"preconditions": {"uid": uid}, "gracePeriodSeconds": 0}
        with unless_changed():
            left = self._call("delete pods", core.delete_namespaced_pod, name, namespace, body=body)
            # A Job with a podFailurePolicy keeps a finalizer on a pod until the kubelet reports the
            # pod's end. A dead node's kubelet never does.
            is_held = _JOB_TRACKING in left["metadata"].get("finalizers", ())
            if is_held and not has_ended(left):
                patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [_JOB_TRACKING]}}
                self._call("patch pods", core.patch_namespaced_pod, name, namespace, patch)

    def node(self, name: str) -> Json:
        return self._call("get nodes", self._core.read_node, name)

    def events(self, selector: str) -> list[Json]:
        method = self._core.list_namespaced_event
        found = self._call("list events", method, self.namespace, field_selector=selector)
        return list(found["items"])

    def secret(self, name: str) -> Json:
        return self._call("get secrets", self._core.read_namespaced_secret, name, self.namespace)

    def create_secret(self, secret: Json) -> Json:
        method = self._core.create_namespaced_secret
        return self._call("create secrets", method, self.namespace, secret)

    def job(self, job: Workload) -> Json:
        """Raises `ApiError` if another job has taken its name."""
        found = self._call_on(job, "get", self._objects.get_namespaced_custom_object)
        if job.uid not in (None, found["metadata"]["uid"]):
            raise ApiError(f"{job} is no longer the job that this pod belongs to")
        return found

    def patch_job(self, job: Workload, merge_patch: Json) -> None:
        self._call_on(job, "patch", self._objects.patch_namespaced_custom_object, merge_patch)

    def may(self, verb: str, group: str, resource: str, name: str = "") -> bool:
        what = {"verb": verb, "group": group, "resource": resource, "name": name}
        body = {"spec": {"resourceAttributes": what | {"namespace": self.namespace}}}
        authorization = self._library.client.AuthorizationV1Api(self._client)
        method = authorization.create_self_subject_access_review
        return bool(self._call("check its permissions", method, body)["status"]["allowed"])

    def _call_on(self, job: Workload, verb: str, method: Callable[..., Any], *body: Json) -> Json:
        kind = job.kind
        path = (kind.group, kind.version, self.namespace, kind.plural, job.name)
        return self._call(f"{verb} {kind.plural}", method, *path, *body)

    def _call(
        self, what: str, method: Callable[..., Any], *args: object, **options: object
    ) -> Json:
        try:
            answer = method(*args, **options, _preload_content=False, _request_timeout=_TIMEOUT)
            return dict(json.loads(answer.data))
        except self._library.client.ApiException as error:
            # A quota or an admission policy also answers 403, with a reason of its own.
            if error.status == 403 and " cannot " not in (why := _message(error.body)):
                raise ApiError(f"cannot {what}: {why}", 403) from None
            if error.status == 403:
                raise ApiError(
                    f"this pod's service account may not {what} in namespace {self.namespace}. "
                    "Add that verb to its Role",
                    403,
                ) from None
            message = f"cannot {what}: {error.status} {error.reason}"
            raise ApiError(message, error.status or NO_ANSWER) from None
        except Exception as error:  # The client lets its HTTP library's errors through.
            raise ApiError(f"cannot {what}: {error}", NO_ANSWER) from None

    @cached_property
    def _core(self) -> Any:
        return self._library.client.CoreV1Api(self._client)

    @cached_property
    def _objects(self) -> Any:
        return self._library.client.CustomObjectsApi(self._client)

    @cached_property
    def _client(self) -> Any:
        client, config = self._library.client, self._library.config
        configuration = client.Configuration()
        try:
            if path := os.environ.get("KUBECONFIG"):
                config.load_kube_config(path, client_configuration=configuration)
            else:
                config.load_incluster_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise ApiError(
                f"this pod has no credentials for Kubernetes ({str(error).rstrip('.')}). "
                "Give it a serviceAccountName, and let its token be mounted"
            ) from None
        configuration.retries = 0  # Each retry would get the whole timeout again.
        return client.ApiClient(configuration)

    @cached_property
    def _library(self) -> Any:
        try:
            import kubernetes
        except ImportError:
            raise ApiError(
                "the package kubernetes is missing. "
                "Add to the image: pip install 'torchrun-resilient[kubernetes]'"
            ) from None
        return kubernetes
