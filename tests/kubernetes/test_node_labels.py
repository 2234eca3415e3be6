"""The shipped ClusterRole lets a pod find its failure domain, with a real API server."""

import pytest

from elastic_agent.platforms.kubernetes.api import Api
from elastic_agent.platforms.kubernetes.pod import Pod
from elastic_agent.platforms.kubernetes.topology import domain_of
from tests.kubernetes.conftest import manifest
from tests.support.cluster import until

pytestmark = pytest.mark.kubernetes


def test_a_pod_has_its_nodes_domain_once_it_may_read_nodes(api, tmp_path, monkeypatch):
    labels = {"cloud.google.com/gce-topology-subblock": "rack-12"}
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "labels": labels}})
    api.create(manifest("rbac.yaml")[0], "default")
    path = "/api/v1/namespaces/default/serviceaccounts/resilient/token"
    token = api.request("POST", path, {"spec": {}})["status"]["token"]
    monkeypatch.setenv("KUBECONFIG", api.kubeconfig(tmp_path / "config", token))
    pod = Pod("pod", Api("default"), manifest={"metadata": {}, "spec": {"nodeName": "n"}})
    try:
        assert domain_of(pod, timeout=60) == ""
        for obj in manifest("node-labels.yaml"):
            api.create(obj)
        assert until(lambda: domain_of(pod), "the ClusterRole to take effect") == "rack-12"
    finally:
        api.request("DELETE", "/api/v1/nodes/n")
