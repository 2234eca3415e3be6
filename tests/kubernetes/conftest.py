import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from examples.local_etcd import free_port
from tests.kubernetes.control_plane import ControlPlane
from tests.kubernetes.stand_in import Kubelets, Operator
from tests.support import forked
from tests.support.cluster import PUPPET, ROOT, until

MANIFESTS = ROOT / "examples" / "kubernetes"


def manifest(name):
    return list(yaml.safe_load_all((MANIFESTS / name).read_text()))


class Rig:
    """One namespace, with one of the shipped jobs in it."""

    def __init__(self, api, cluster):
        self.api, self.cluster, self.namespace = api, cluster, cluster.job_id
        self.names = {
            "/workspace/train.py": str(PUPPET),
            "quick-start-master-0": "127.0.0.1",
            "etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379": cluster.endpoint,
        }
        self.port = free_port()
        self.operator = Operator(api, self.namespace, self.port)
        self.kubelets = Kubelets(api, self.namespace, cluster, self.names)
        self.rbac = manifest("rbac.yaml")
        self.is_over = threading.Event()
        self._job = None
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}})

    def add_nodes(self, names):
        """Each has room for one pod. The scheduler prefers the earlier letters."""
        for name in names:
            taints = [
                {"key": f"t{n}", "effect": "PreferNoSchedule"} for n in range(ord(name) - ord("a"))
            ]
            room = {"cpu": "8", "memory": "8Gi", "pods": "9", "nvidia.com/gpu": "8"}
            self.api.create({
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name},
                "spec": {"taints": taints},
                "status": {"allocatable": room, "capacity": room},
            })  # fmt: skip

    def submit(self, name, *, spares=0, edit=lambda job: None, **policy):
        """It is cut down to two seats of one worker, on machines that have no GPU and no volume."""
        *others, job = manifest(f"{name}.yaml")
        job["spec"]["nprocPerNode"] = "1"
        replicas = job["spec"]["pytorchReplicaSpecs"]
        for replica in replicas.values():
            for volume in replica["template"]["spec"]["volumes"]:
                if volume.pop("persistentVolumeClaim", None):
                    volume["hostPath"] = {"path": "/shared"}
        if name == "production":
            job["spec"]["elasticPolicy"] |= {"minReplicas": 2, "maxReplicas": 2}
            replicas["Worker"]["replicas"] = 2 + spares
            shipped = yaml.safe_load(others[0]["data"]["policy.yaml"])
            others[0]["data"]["policy.yaml"] = yaml.safe_dump(
                shipped | {"health_check": []} | policy
            )
        else:
            self.cluster.endpoint = f"127.0.0.1:{self.port}"
            self.cluster.policy(**policy)
        edit(job)
        for thing in (*self.rbac, *others, job):
            self.api.create(thing, self.namespace)
        self.cluster.job_id = f"{self.namespace}/{name}"
        self.operator.outcome = None
        self._job = f"/apis/kubeflow.org/v1/namespaces/{self.namespace}/pytorchjobs/{name}"

    def delete_job(self):
        path, self._job = self._job, None
        self.api.request("DELETE", path)
        self.api.request("DELETE", f"/api/v1/namespaces/{self.namespace}/pods?gracePeriodSeconds=0")

    def delete_pod(self, name):
        self.api.request("DELETE", f"/api/v1/namespaces/{self.namespace}/pods/{name}")

    def pods(self):
        return self.api.request("GET", f"/api/v1/namespaces/{self.namespace}/pods")["items"]

    def nodes_to_avoid(self):
        template = self.api.request("GET", self._job)["spec"]["pytorchReplicaSpecs"]["Worker"][
            "template"
        ]
        affinity = template["spec"].get("affinity", {}).get("nodeAffinity", {})
        terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get(
            "nodeSelectorTerms", []
        )
        return {field["values"][0] for term in terms for field in term.get("matchFields", ())}

    def containers_on(self, node):
        return [c for c in list(self.kubelets.containers.values()) if c.node == node]

    def outcome(self):
        return until(lambda: self.operator.outcome, "the job to end")

    def succeeds(self):
        self.cluster.write("finish", "")
        return self.outcome() == "Succeeded"

    def run(self):
        while not self.is_over.wait(0.1):
            pods = self.pods()
            if job := self._job and self.api.request("GET", self._job):
                self.operator.reconcile(job, pods)
            self.kubelets.reconcile(pods)


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    forked.preload("kubernetes")
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")).running() as running:
        yield running


@pytest.fixture
def rig(api, cluster):
    made = Rig(api, cluster)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(made.run)
        try:
            yield made
        finally:
            made.is_over.set()
            running.result()
            api.request("DELETE", f"/api/v1/namespaces/{made.namespace}/pods?gracePeriodSeconds=0")
            api.request("DELETE", "/api/v1/nodes")
