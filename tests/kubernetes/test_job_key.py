"""How the pods of a job come by one key, with a real API server and no agents."""

import asyncio
import base64
import logging
import os
import random
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from elastic_agent.platforms import key_files
from elastic_agent.platforms.kubernetes import job_key
from elastic_agent.platforms.kubernetes.api import NO_ANSWER, Api, ApiError
from elastic_agent.platforms.kubernetes.platform import Kubernetes, KubernetesJob
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.platforms.kubernetes.workload import PYTORCH_JOB, Workload
from elastic_agent.platforms.plain import JobKeyError
from elastic_agent.policy.model import RestartPolicy
from rendezvous.errors import RecreateError, UsageError
from rendezvous.store import ForeignServerError, OtherKeyError
from tests.kubernetes.conftest import KEY, manifest
from tests.kubernetes.control_plane import path_of
from tests.simulation.world import World
from tests.support.cluster import until

JOB, SECRET = "quick-start", "quick-start-resilient-key"
GET_JOB, PATCH_JOB = ("get", "pytorchjobs"), ("patch", "pytorchjobs")
GET_SECRET, CREATE_SECRET = ("get", "secrets"), ("create", "secrets")


class Namespace:
    """Has a PyTorchJob. Each `pod` gets a service account with a part of the shipped Role."""

    def __init__(self, api, folder, monkeypatch):
        self.api, self._folder, self._monkeypatch = api, folder, monkeypatch
        self.name = f"keys-{uuid.uuid4().hex[:8]}"
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})
        self.secret_path = f"/api/v1/namespaces/{self.name}/secrets/{SECRET}"
        self.submit()

    def submit(self, **metadata):
        [job] = manifest(f"{JOB}.yaml")
        job["metadata"] |= metadata
        self.uid = self.api.create(job, self.name)["metadata"]["uid"]
        self.job_path = f"{path_of(job, self.name)}/{JOB}"

    def annotations(self):
        return self.api.request("GET", self.job_path)["metadata"].get("annotations", {})

    def secret(self):
        return self.api.request("GET", self.secret_path)

    def plant_secret(self, **metadata):
        secret = {"apiVersion": "v1", "kind": "Secret", "stringData": {"key": "planted"}}
        self.api.create(secret | {"metadata": {"name": SECRET, **metadata}}, self.name)

    def pod(self, *forbidden):
        name = f"account-{uuid.uuid4().hex[:8]}"
        account, role, binding = manifest("rbac.yaml")
        for rule in role["rules"]:
            rule["verbs"] = [v for v in rule["verbs"] if (v, *rule["resources"]) not in forbidden]
        role["rules"] = [rule for rule in role["rules"] if rule["verbs"]]
        binding["roleRef"]["name"] = binding["subjects"][0]["name"] = name
        for obj in (account, role, binding):
            self.api.create(obj | {"metadata": {"name": name}}, self.name)
        path = f"/api/v1/namespaces/{self.name}/serviceaccounts/{name}/token"
        token = self.api.request("POST", path, {"spec": {}})["status"]["token"]
        self._monkeypatch.setenv("KUBECONFIG", self.api.kubeconfig(self._folder / name, token))
        client = CountingApi(self.name)
        until(lambda: client.may("list", "", "events"), "the Role to take effect")
        client.calls.clear()
        return Pod("pod", client, Workload(PYTORCH_JOB, JOB, self.uid))

    def key(self, *forbidden):
        return job_key.read_or_make(self.pod(*forbidden))


class CountingApi(Api):
    def __init__(self, namespace):
        super().__init__(namespace)
        self.calls, self.failures = [], {}  # The failures are lists of statuses, by call.

    def _call(self, what, *args, **options):
        self.calls.append(what)
        if statuses := self.failures.get(what):
            raise ApiError(f"cannot {what}: refused {args[-1]}", statuses.pop())
        return super()._call(what, *args, **options)


@pytest.fixture
def namespace(api, tmp_path, monkeypatch):
    return Namespace(api, tmp_path, monkeypatch)


@pytest.mark.kubernetes
@pytest.mark.parametrize(
    ("forbidden", "origin"),
    [
        ((), "the Secret"),
        ((GET_JOB, PATCH_JOB), "the Secret"),
        ((PATCH_JOB,), "the Secret"),
        ((GET_SECRET, CREATE_SECRET), "the annotation"),
        ((GET_SECRET,), "the annotation"),
        ((CREATE_SECRET,), "the annotation"),
    ],
)
def test_pods_that_start_together_and_a_later_one_with_more_rights_have_one_key(
    namespace, caplog, forbidden, origin
):
    caplog.set_level(logging.DEBUG)
    pod = namespace.pod(*forbidden)
    with ThreadPoolExecutor(8) as threads:
        [key] = set(threads.map(job_key.read_or_make, [pod] * 8))
    assert key.origin.startswith(origin) and key.is_from_scheduler
    later = namespace.pod()
    assert job_key.read_or_make(later) == key
    assert key.text not in caplog.text

    is_in_secret = origin == "the Secret"
    assert (key.text in namespace.annotations()[KEY]) != is_in_secret
    assert caplog.text.count("A Secret would be safer") == (0 if is_in_secret else 1)
    if is_in_secret:
        assert [one["uid"] for one in namespace.secret()["metadata"]["ownerReferences"]] == [
            namespace.uid
        ]
    else:
        assert namespace.secret() is None
    later.api.calls.clear()
    job_key.read_or_make(later)
    assert len(later.api.calls) == (2 if is_in_secret else 1)


@pytest.mark.kubernetes
def test_a_later_pod_that_cannot_have_the_secret_makes_no_second_key(namespace):
    namespace.key()
    with pytest.raises(RecreateError, match=rf"resourceNames: \[{SECRET}\], verbs: \[get\]"):
        namespace.key(GET_SECRET)
    owners = namespace.secret()["metadata"]["ownerReferences"]
    namespace.api.request("DELETE", namespace.secret_path)
    with pytest.raises(RecreateError, match="has been deleted or changed"):
        namespace.key()
    namespace.plant_secret(ownerReferences=owners)
    with pytest.raises(RecreateError, match="has been deleted or changed"):
        namespace.key()


@pytest.mark.kubernetes
@pytest.mark.parametrize("is_an_earlier_jobs", [True, False])
def test_a_secret_that_is_not_this_jobs_is_never_used_even_after_it_has_gone(
    namespace, monkeypatch, is_an_earlier_jobs
):
    monkeypatch.setattr(job_key, "LOOK_UP_WAIT", 0)
    earlier = Workload(PYTORCH_JOB, JOB, str(uuid.uuid4())).as_owner
    # The finalizer holds the Secret in the state in which the garbage collector is late.
    stale = {"ownerReferences": [earlier], "finalizers": ["example.com/late"]}
    namespace.plant_secret(**(stale if is_an_earlier_jobs else {}))
    with pytest.raises(
        RecreateError if is_an_earlier_jobs else job_key.NoAccessError,
        match="was not made for this job",
    ):
        namespace.key(PATCH_JOB)
    key = namespace.key()
    assert key.text != "planted" and key.origin.startswith("the annotation")
    namespace.api.request("PATCH", namespace.secret_path, {"metadata": {"finalizers": None}})
    namespace.api.request("DELETE", namespace.secret_path)
    assert namespace.key() == key


@pytest.mark.kubernetes
def test_a_manifest_that_was_copied_from_a_running_job_gets_a_new_key(namespace):
    old_pod = namespace.pod(GET_SECRET)
    first, annotations = job_key.read_or_make(old_pod), namespace.annotations()
    namespace.api.request("DELETE", namespace.job_path)
    namespace.submit(annotations=annotations)
    assert namespace.key(GET_SECRET).text != first.text
    with pytest.raises(RecreateError, match="no longer the job"):
        job_key.read_or_make(old_pod)


@pytest.mark.kubernetes
def test_an_outage_is_waited_out_and_then_stops_only_an_agent_that_needs_the_key(
    namespace, monkeypatch, caplog
):
    pod = namespace.pod()
    with monkeypatch.context() as patch:
        patch.setattr(job_key, "LOOK_UP_WAIT", 0)
        patch.setattr(job_key, "new_key_text", lambda: "canary")
        pod.api.failures = {"create secrets": [500, 500]}
        platform = KubernetesJob({}, pod)
        assert not platform.job_key(is_needed=False).is_from_scheduler
        with pytest.raises(RecreateError, match="cannot create secrets: refused") as raised:
            platform.job_key(is_needed=True)
    assert base64.b64encode(b"canary").decode() not in str(raised.value)
    assert "This agent continues" in caplog.text
    assert KEY not in namespace.annotations()

    pod.api.failures = {"get secrets": [NO_ANSWER], "patch pytorchjobs": [429]}
    assert KubernetesJob({}, pod).job_key(is_needed=True).origin == f"the Secret {SECRET}"


@pytest.mark.kubernetes
def test_a_pod_that_may_use_neither_has_the_key_of_its_home_or_is_told_to_mount_one(
    namespace, monkeypatch
):
    pod = namespace.pod(GET_SECRET, PATCH_JOB)
    key = KubernetesJob({}, pod).job_key(is_needed=True)
    assert key.file == str(key_files.in_home()) and not key.is_from_scheduler
    assert "may not patch pytorchjobs" in key.how_to_share("a")
    assert "RESILIENT_KEY_FILE" in key.how_to_share("a")

    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr("tempfile.tempdir", os.devnull)  # as on a read-only root file system
    platform = KubernetesJob({}, pod)
    assert "kubectl create secret" in platform.job_key(is_needed=False).how_to_share("a")
    with pytest.raises(UsageError, match="kubectl create secret"):
        platform.job_key(is_needed=True)


@pytest.mark.kubernetes
def test_a_command_reads_the_key_and_never_makes_one(namespace):
    # The pod may not even look itself up, and knows its job from its name.
    environ = {"KUBERNETES_SERVICE_HOST": "", "POD_NAME": f"{JOB}-worker-0", "PET_NNODES": "2"}
    environ["POD_NAMESPACE"] = namespace.name
    pod = namespace.pod(("get", "pods"))
    assert list(job_key.existing_keys(environ)) == []
    assert (namespace.secret(), namespace.annotations()) == (None, {})
    key = job_key.read_or_make(replace(pod, job=Workload(PYTORCH_JOB, JOB)))
    assert list(job_key.existing_keys(environ)) == [key]
    for forbidden in (GET_SECRET, GET_JOB):
        namespace.pod(forbidden)
        assert list(job_key.existing_keys(environ)) == []


@pytest.mark.kubernetes
def test_only_the_examples_with_fence_pods_let_a_pod_create_pods(namespace):
    pod = namespace.pod()
    assert not pod.api.may("create", "", "pods") and not pod.api.may("patch", "", "pods")
    pod = replace(pod, manifest={"metadata": {"uid": "u"}, "status": {}})
    assert list(KubernetesJob({}, pod).advice(2, RestartPolicy())) == []
    for name in ("quick-start", "production"):
        assert "Role" not in [obj["kind"] for obj in manifest(f"{name}.yaml")]


def refusal_for(error):
    async def join():
        world = World(random.Random(0), 1, RestartPolicy())
        process = world.start("a", arguments={"may be": "refused"})
        process.link.read = refuse
        await process.task
        return process.refusal

    async def refuse(*keys, **options):
        raise error

    return asyncio.run(join())


@pytest.mark.parametrize(("is_transient", "code"), [(True, 201), (False, 2)])
def test_a_pod_that_lacks_the_key_after_an_outage_does_not_fail_its_job(is_transient, code):
    pod = Pod("pod", Api("team"), problem="no answer", is_problem_transient=is_transient)
    platform = Kubernetes({"JOB_COMPLETION_INDEX": "1"}, pod)
    assert platform.exit_code(JobKeyError("the user has supplied a wrong key"), None) == 2
    platform.job_key(is_needed=True)
    assert platform.exit_code(JobKeyError("its snapshots need another key"), None) == code
    assert platform.exit_code(refusal_for(OtherKeyError("it has another key")), None) == code
    assert platform.exit_code(refusal_for(ForeignServerError("it has no TLS")), None) == 2
    assert platform.exit_code(UsageError("no such script"), None) == 2


def test_outside_a_pod_a_command_imports_neither_the_client_nor_torch():
    code = f"""
import sys, {job_key.__name__} as job_key
assert not list(job_key.existing_keys({{}})) and not {{"kubernetes", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
