"""The few calls that we make to Kubernetes, in plain JSON. Each blocks, for a bounded time."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from rendezvous.errors import ProviderError

Json = dict[str, Any]

_JOBS = ("kubeflow.org", "v1")
_TIMEOUT = (10, 10)  # to connect and to read; releases 29 to 35 of the client ignore a float


class ApiError(ProviderError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # HTTP's, or 0 if there was no request

    @property
    def is_transient(self) -> bool:
        return self.status in (409, 429) or self.status >= 500


class Api:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def pod(self, name: str) -> Json:
        return self._call("get pods", self._core.read_namespaced_pod, name, self.namespace)

    def pods(self, selector: str) -> list[Json]:
        method = self._core.list_namespaced_pod
        return list(
            self._call("list pods", method, self.namespace, label_selector=selector)["items"]
        )

    def delete_pod(self, name: str, uid: str) -> None:
        """Delete it without grace, unless it is gone.

        Names are reused, so the UID must match too.
        """
        body = {"preconditions": {"uid": uid}, "gracePeriodSeconds": 0}
        try:
            self._call(
                "delete pods", self._core.delete_namespaced_pod, name, self.namespace, body=body
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    def job(self, name: str) -> Json:
        method = self._objects.get_namespaced_custom_object
        return self._call("get pytorchjobs", method, *_JOBS, self.namespace, "pytorchjobs", name)

    def patch_job(self, name: str, merge_patch: Json) -> None:
        method = self._objects.patch_namespaced_custom_object
        self._call(
            "patch pytorchjobs", method, *_JOBS, self.namespace, "pytorchjobs", name, merge_patch
        )

    def may(self, verb: str, group: str, resource: str, name: str = "") -> bool:
        what = {"verb": verb, "group": group, "resource": resource, "name": name}
        body = {"spec": {"resourceAttributes": what | {"namespace": self.namespace}}}
        method = self._library.client.AuthorizationV1Api(
            self._client
        ).create_self_subject_access_review
        return bool(self._call("check its permissions", method, body)["status"]["allowed"])

    def _call(
        self, what: str, method: Callable[..., Any], *args: object, **options: object
    ) -> Json:
        try:
            answer = method(*args, **options, _preload_content=False, _request_timeout=_TIMEOUT)
            return dict(json.loads(answer.data))
        except self._library.client.ApiException as error:
            if error.status == 403:
                raise ApiError(
                    f"this pod's service account may not {what} in namespace {self.namespace}. "
                    "Add that verb to its Role",
                    403,
                ) from None
            raise ApiError(
                f"cannot {what}: {error.status} {error.reason}", error.status or 503
            ) from None
        except Exception as error:  # The client lets its HTTP library's errors through.
            raise ApiError(f"cannot {what}: {error}", 503) from None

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
