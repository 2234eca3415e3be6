"""The shipped manifests get no advice, and each mistake in one gets its own."""

import math

import pytest

from elastic_agent.platforms.kubernetes.advice import about
from elastic_agent.platforms.kubernetes.workload import JOB, JOB_SET, PYTORCH_JOB, Workload
from tests.kubernetes.conftest import job_spec_of, manifest
from tests.kubernetes.operators import job_set_for

VOLCANO = {"scheduling.k8s.io/group-name": "g"}
TOPOLOGY = {"kueue.x-k8s.io/podset-required-topology": "rack"}
FAILS_UNLESS_ABOVE_127 = {
    "action": "FailJob",
    "onExitCodes": {"operator": "NotIn", "values": [200]},
}


def shipped(name):
    *others, job = manifest(f"{name}.yaml")
    return job_set_for(others[-1], job) if job["kind"] == "TrainJob" else job


def advice(job, size=2, annotations=None, stop_grace=30):
    [kind] = (kind for kind in (JOB, JOB_SET, PYTORCH_JOB) if kind.name == job["kind"])
    labels = {"jobset.sigs.k8s.io/replicatedjob-name": "node"}
    pod = {"metadata": {"labels": labels, "annotations": annotations or {}}}
    return list(about(Workload(kind, "it"), job, pod, size, stop_grace, can_move=True))


@pytest.mark.parametrize("name", ["trainer-v2", "indexed-job", "quick-start", "production"])
def test_a_shipped_manifest_gets_none(name):
    assert advice(shipped(name)) == []


@pytest.mark.parametrize(
    ("name", "path"),
    [("indexed-job", "spec"), ("trainer-v2", "spec.replicatedJobs[node].template.spec")],
)
@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"backoffLimitPerIndex": None, "backoffLimit": 0}, "backoffLimit: 1000"),
        ({"backoffLimitPerIndex": None}, "backoffLimit: 1000"),
        ({"backoffLimitPerIndex": 0}, "backoffLimitPerIndex: 1000"),
        ({"podFailurePolicy": None}, "podFailurePolicy: {rules"),
        ({"podFailurePolicy": {"rules": [FAILS_UNLESS_ABOVE_127]}}, None),
        (
            {"template": {"spec": {"restartPolicy": "OnFailure"}}},
            "template.spec.restartPolicy: Never",
        ),
    ],
)
def test_of_a_job(name, path, changes, fix):
    spec = job_spec_of(job := shipped(name))
    spec |= changes
    for key in [key for key, value in changes.items() if value is None]:
        del spec[key]
    assert [f"Set {path}.{fix}" in text for text in advice(job)] == [True] * bool(fix)


def test_kueues_topology_needs_a_spare():
    [text] = advice(shipped("trainer-v2"), annotations=TOPOLOGY)
    assert "Kueue" in text and "more replicas than --nnodes" in text
    assert advice(shipped("trainer-v2"), size=1, annotations=TOPOLOGY) == []


def test_volcano_must_not_count_the_spares():
    job = shipped("production")
    assert advice(job, size=5, annotations=VOLCANO) == []
    [text] = advice(job, size=4, annotations=VOLCANO)
    assert text.endswith("Set spec.runPolicy.schedulingPolicy.minAvailable to 4")
    job["spec"]["runPolicy"] = {"schedulingPolicy": {"minAvailable": 4}}
    assert advice(job, size=4, annotations=VOLCANO) == []
    [text] = advice(shipped("trainer-v2"), size=1, annotations=VOLCANO)
    assert "minMember" in text


@pytest.mark.parametrize(
    ("stop_grace", "ending"), [(1209600.0, "above 1209600"), (math.inf, "above that")]
)
def test_the_advised_grace_period_can_be_written_in_a_manifest(stop_grace, ending):
    [text] = advice(shipped("indexed-job"), stop_grace=stop_grace)
    assert text.endswith(f"terminationGracePeriodSeconds {ending}")
