"""Where an agent's failure domain and its address for snapshots come from."""

import threading
from types import SimpleNamespace

import pytest

from elastic_agent.launch.join_request import snapshot_address
from elastic_agent.platforms.detection import detect_locally
from elastic_agent.platforms.kubernetes import topology
from elastic_agent.platforms.kubernetes.api import ApiError
from elastic_agent.platforms.kubernetes.platform import Kubernetes
from elastic_agent.platforms.kubernetes.pod import Pod
from rendezvous.errors import UsageError

ZONE = {"topology.kubernetes.io/zone": "west"}


def slurm(address, pattern):
    variables = {"SLURM_TOPOLOGY_ADDR": address, "SLURM_TOPOLOGY_ADDR_PATTERN": pattern}
    return detect_locally(variables | {"SLURM_JOB_ID": "1"})


@pytest.mark.parametrize(
    ("address", "pattern", "domain"),
    [
        ("core.leaf3.gpu17", "switch.switch.node", "leaf3"),
        (".core.leaf3.gpu17.example.org", "switch.switch.switch.node", "leaf3"),
        ("leaf[1-2].gpu17", "switch.node", "leaf[1-2]"),
        ("b8.gpu17", "block.node", "b8"),
        ("gpu17.example.org", "node", ""),
        ("..gpu17", "switch.switch.node", ""),
        ("gpu17", "switch.node", ""),
        ("", "", ""),
    ],
)
def test_under_slurm_the_domain_is_the_leaf_switch_or_block(address, pattern, domain):
    assert slurm(address, pattern).failure_domain(None) == domain


def test_a_given_name_takes_precedence_and_stays_as_it_is():
    assert slurm("b8.gpu17", "block.node").failure_domain("$(hall) 2/é") == "$(hall) 2/é"


@pytest.mark.parametrize("name", ["a\nb", "\x1b[2J", " a", "\udcff", "a" * 256])
def test_a_name_that_cannot_be_shown_is_refused(name):
    with pytest.raises(UsageError, match="--failure-domain"):
        detect_locally({}).failure_domain(name)


def pod_with(node, labels=None):
    metadata = {"uid": "u", "labels": labels or {}}
    manifest = {"metadata": metadata, "spec": {"nodeName": "n"}, "status": {}}
    return Pod("p", SimpleNamespace(node=node), manifest=manifest)


def test_in_a_pod_the_domain_is_the_nodes_most_specific_label():
    labels = ZONE | {f"topology.k8s.aws/network-node-layer-{n}": f"nn-{n}" for n in (1, 2, 3)}
    pod = pod_with({"n": {"metadata": {"labels": labels}}}.get)
    assert Kubernetes({}, pod).failure_domain(None) == "nn-3"


def test_a_pod_that_may_not_read_its_node_has_only_its_own_labels():
    def refuse(name):
        raise ApiError("forbidden", 403)

    assert topology.domain_of(pod_with(refuse)) == ""
    assert topology.domain_of(pod_with(refuse, ZONE)) == "west"


def test_an_api_server_that_does_not_answer_is_not_waited_for():
    answer = threading.Event()
    assert topology.domain_of(pod_with(lambda name: answer.wait()), timeout=0) == ""
    answer.set()


def test_a_pod_that_could_not_read_itself_does_not_ask_again():
    assert topology.domain_of(Pod("p", api=None)) == ""


def test_an_interface_gives_its_address_and_an_unknown_one_the_list():
    assert snapshot_address("lo") == "127.0.0.1"
    with pytest.raises(UsageError, match=r"'nope0', which .* not have.*lo \(127\.0\.0\.1\)"):
        snapshot_address("nope0")
