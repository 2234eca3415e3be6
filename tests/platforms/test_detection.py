"""What each platform answers. A pod here has no credentials, so it cannot look itself up."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest

from elastic_agent.cli import doctor
from elastic_agent.cli.main import main as resilient
from elastic_agent.platforms.detection import detect
from elastic_agent.policy.model import RestartPolicy
from rendezvous.errors import ExcludedError, UnreachableError, UsageError
from rendezvous.records.nodes import Request
from rendezvous.settings import JoinRequest, Settings
from tests.platforms.test_slurm import TASK

SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "2", "SLURMD_NODENAME": "gpu-3"}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "web-0", "POD_NAMESPACE": "team"}
REPLICA = POD | {"POD_NAME": "train-worker-1", "PET_NNODES": "2"}
INDEXED = POD | {"JOB_COMPLETION_INDEX": "1", "PET_NNODES": "2", "PET_MASTER_ADDR": "t-node-0-0.t"}


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("environ", "any_pod", "name"),
    [
        ({}, True, "Platform"),
        (SLURM, True, "Slurm"),
        (TASK, True, "SlurmTask"),
        (POD, True, "Kubernetes"),
        (POD, False, "Platform"),
        (POD | SLURM, True, "Slurm"),
        (REPLICA, False, "KubernetesJob"),
        (INDEXED, False, "Kubernetes"),
        (INDEXED | {"PET_NNODES": "1"}, False, "Platform"),
    ],
)
def test_the_platform_is_told_from_the_variables(environ, any_pod, name):
    assert type(detect(environ, any_pod=any_pod)).__name__ == name


def test_a_node_is_named_by_the_user_then_the_scheduler_then_the_host():
    assert detect(SLURM | {"NODE_NAME": "set"}).node_name("given") == "given"
    assert detect(SLURM | {"NODE_NAME": "set"}).node_name(None) == "set"
    assert detect(SLURM).node_name(None) == "gpu-3"
    assert detect({}).node_name(None) == socket.gethostname()


def test_a_pod_that_does_not_know_its_node_never_gets_its_predecessors_name(caplog):
    assert detect(POD).node_name(None) != detect(POD).node_name(None)
    assert "fieldPath: spec.nodeName" in caplog.text


def test_the_scheduler_names_the_job_and_its_submission():
    assert detect(SLURM | {"SLURM_RESTART_COUNT": "1"}).submission == "slurm-7.2.1"
    assert detect(REPLICA).job_id == "team/train"


def test_doctor_fails_an_indexed_pod_that_cannot_look_itself_up(monkeypatch, capsys):
    for name, value in (INDEXED | {"NODE_NAME": "a"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(doctor, "_CHECKS", {"kubernetes": doctor._CHECKS["kubernetes"]})
    assert resilient(["doctor"]) == 1
    assert "cannot look its job up" in capsys.readouterr().out


def test_only_a_replica_has_the_provider_kubernetes():
    request = JoinRequest(Settings("job"), size=2, node="a")
    asking = RestartPolicy(placement={"provider": "kubernetes"})
    assert detect(REPLICA).provider_name(RestartPolicy()) == "kubernetes"
    assert detect(POD).provider_name(RestartPolicy()) == "spares"
    detect(REPLICA).prepare(request, asking)
    with pytest.raises(UsageError, match="not a pod of a PyTorchJob"):
        detect(POD).prepare(request, asking)


@pytest.mark.parametrize("environ", [{}, TASK, REPLICA], ids=["plain", "slurm", "kubernetes"])
def test_every_platform_has_the_provider_command(environ, tmp_path):
    platform, given = detect(environ), tmp_path / "given"
    policy = RestartPolicy(placement={"command": ["tee", str(given)]})
    platform.prepare(JoinRequest(Settings("job"), size=2, node="a"), policy)
    job = SimpleNamespace(run="r", spec=SimpleNamespace(submission=None, size=2))
    request = Request(action="replace_node", round=1, node="b", reason="it was lost")
    asyncio.run(platform.avoid(["b", "c"]))
    asyncio.run(platform.fulfil(job, request))
    fields = json.loads(given.read_text())
    assert (fields["node"], fields["avoid"]) == ("b", ["b", "c"])


@pytest.mark.parametrize(
    ("environ", "codes"),
    [({}, [2, 2, 200, 1]), (REPLICA, [2, 201, 200, 1])],
    ids=["plain", "replica"],
)
def test_the_exit_code_for_an_error_before_the_job_has_started(environ, codes):
    errors = [UsageError(), UnreachableError(), ExcludedError(), KeyError()]
    assert [detect(environ).exit_code(error, Settings("job")) for error in errors] == codes
