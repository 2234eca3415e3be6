"""What a release has stored opens, whole, in every later one. Never change what is in `stored`."""

import contextlib
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from elastic_agent import JobClient, RestartPolicy, SnapshotStorage, State
from elastic_agent.cli.main import main as resilient
from elastic_agent.policy.model import summary
from elastic_agent.runtime.state.deferred import DeferredState
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.workers.warm.recipe import SharedRecipe
from rendezvous import records
from rendezvous.core.admission import Join, Observed, admit
from rendezvous.store import Put
from rendezvous.version import VERSION
from tests.checkpoints.test_one_rank import count_to
from tests.frameworks.test_storage import is_at, state_at
from tests.support.etcd import keys_of, write
from tests.support.resumes import Events

STORED = Path(__file__).with_name("stored")
# A sample is named for its format. Those with no commit in the name are the format's first.
JOB, LATER_JOB = (
    json.loads((STORED / name).read_text()) for name in ("job-1.json", "job-1-d1bfdae.json")
)
KINDS = {
    "job": records.Job,
    "arbiter": records.Election,
    "members": records.AgentRecord,
    "seats": records.Seat,
    "claims": records.Claim,
    "reports": records.Report,
    "excluded": records.Exclusion,
    "events": records.Event,
    "pulses": records.RoundProgress,
    "requests": records.Request,
    "recipes": SharedRecipe,
    "progress": records.WaitReason,
    "delivered": records.Delivered,
    "recent": records.Recent,
    "nodes": records.NodeRecord,
    "last-seen": records.LastSeen,
}
# These meant something only while the agents that wrote them were alive.
DROPPED = {"job": {"secret"}, "members": {"secret", "beacon_port", "echo_port", "meeting_port"}}


def is_within(part, whole):
    if isinstance(part, dict):
        return all(key in whole and is_within(value, whole[key]) for key, value in part.items())
    return part == whole


@pytest.mark.parametrize("sample", [JOB, LATER_JOB], ids=["first", "d1bfdae"])
def test_no_field_of_a_record_is_lost_and_no_secret_is_written_back(sample):
    for key, value in sample.items():
        kind = key.partition("/")[0]
        written = json.loads(KINDS[kind].decode(key, json.dumps(value).encode()).encode())
        dropped = DROPPED.get(kind, set())
        assert is_within({name: value[name] for name in value.keys() - dropped}, written), key
        assert dropped.isdisjoint(written)


def test_a_changed_default_keeps_no_agent_out_of_a_running_job():
    stored = records.Job.decode("job", json.dumps(JOB["job"]).encode())
    commands = {key: stored.spec.policy[key] for key in ("notify", "placement.command")}

    def spec(**keys):
        return stored.spec.replace(policy=summary(RestartPolicy(**keys)) | commands)

    def admits(theirs, ours):
        newcomer = records.AgentRecord(agent="x", node="x", address="x", task=stored.tasks[0])
        observed = Observed(stored.replace(spec=theirs), has_members=True)
        return isinstance(admit(observed, ours, newcomer), Join)

    assert admits(stored.spec, spec()) and admits(spec(), stored.spec)
    assert not admits(stored.spec, spec(backoff=5))
    assert not admits(spec(), spec(backoff=0))


# The first release stored no account, so that one is worked out from the events.
MIGRATED = {"training": 15.391, "starting": 0.022, "unnoticed": 0.004, "stopping": 0.014}
MIGRATED |= {"waiting": 0.221, "redone": 0}
AS_STORED = {"training": 0.13, "starting": 0.439, "stopping": 0.037, "waiting": 5.065, "redone": 0}


@pytest.mark.parametrize(
    ("sample", "seconds"), [(JOB, MIGRATED), (LATER_JOB, AS_STORED)], ids=["first", "d1bfdae"]
)
def test_a_stored_job_is_shown_and_resumed(cluster, sample, seconds):
    root = keys_of(cluster).root
    lasting = (key for key in sample if not key.startswith(("arbiter", "members", "claims")))
    write(cluster, *(Put(root + key, json.dumps(sample[key]).encode()) for key in lasting))
    history = JobClient(cluster.endpoint, cluster.job_id).history()
    assert (history["phase"], history["faults_by_node"]) == ("abandoned", {"b": {"hardware": 1}})
    assert {kind: history["account"][kind] for kind in seconds} == pytest.approx(seconds, abs=0.002)
    assert cluster.status()["version"] == "0.1.0"

    cluster.conf = "submission=stored"
    assert cluster.start("b").wait() == 200
    cluster.start("a"), cluster.start("c")
    assert cluster.nodes(3) == ["a", "c"]
    assert (cluster.status()["budget_used"], cluster.status()["version"]) == (2, VERSION)
    resumed = JobClient(cluster.endpoint, cluster.job_id).history()
    assert resumed["rounds"][0] == history["rounds"][0]
    assert resumed["launched"] == history["launched"]


written_by_torch_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="it needs that torch")
SHARDED = {"weight": [[-1, -1], [1, 1], [3, 3]], "bias": [-1, 0, 1]}


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


@written_by_torch_2_13
@pytest.mark.parametrize(
    "sample",
    ["checkpoint-1", "checkpoint-2", "checkpoint-2-d1bfdae", "checkpoint-3", "checkpoint-4"],
)
def test_a_stored_checkpoint_is_resumed(tmp_path, sample):
    shutil.copytree(STORED / sample, tmp_path / "ckpt")
    assert count_to(5, tmp_path / "ckpt") == (2, count_to(5, None)[1])


@written_by_torch_2_13
@pytest.mark.parametrize(
    "sample", ["checkpoint-1-sharded", "checkpoint-2-sharded", "checkpoint-2-sharded-d1bfdae"]
)
def test_a_stored_checkpoint_of_two_ranks_is_exported_and_restored_on_one(tmp_path, sample):
    assert resilient(["export", str(STORED / sample), str(tmp_path / "net.pt")]) == 0
    exported = torch.load(tmp_path / "net.pt", weights_only=True)
    assert {name: as_lists(tensors) for name, tensors in exported.items()} == {"net": SHARDED}

    state, net = State(shutil.copytree(STORED / sample, tmp_path / "ckpt")), torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(net.parameters())
    assert state.restore(net=net, optimizer=optimizer) == 1
    state.close()
    assert as_lists(net.state_dict()) == SHARDED
    assert optimizer.param_groups[0]["momentum"] == 0.5
    assert optimizer.state[net.bias]["momentum_buffer"].tolist() == [1, 1, 1]


def train_to(steps, folder):
    """Train channels-last weights, and a parameter in a dict, with a fused optimizer."""
    weight = torch.arange(16.0).view(2, 2, 2, 2)
    net = torch.nn.ParameterList([weight.contiguous(memory_format=torch.channels_last)])
    scalars = {"deep": [scale := torch.nn.Parameter(torch.ones(()))]}
    optimizer = torch.optim.AdamW([net[0], scale], 0.1, fused=True)
    with contextlib.closing(State(folder)) as state:
        first = state.restore(net=net, optimizer=optimizer, scalars=scalars)
        for step in range(first, steps):
            (net[0].sin() * scale).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            state.commit(step + 1)
    return first, [*net[0].flatten().tolist(), scale.item()]


@written_by_torch_2_13
@pytest.mark.parametrize("sample", ["checkpoint-2-strides-d1bfdae", "checkpoint-3-strides"])
def test_strides_and_identity_are_restored_even_from_a_format_that_lacks_them(tmp_path, sample):
    first, weights = train_to(4, shutil.copytree(STORED / sample, tmp_path / "ckpt"))
    assert (first, weights) == (2, pytest.approx(train_to(4, None)[1], abs=1e-5))


@written_by_torch_2_13
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_snapshot_storage_is_resumed(tmp_path):
    storage = SnapshotStorage(
        shutil.copytree(STORED / "checkpoint-2-storage-d1bfdae", tmp_path / "c")
    )
    dcp.load(state := state_at(0), storage_reader=storage)
    storage.close()
    assert storage.step == 3 and is_at(state, 3)


@written_by_torch_2_13
def test_as_many_ranks_as_saved_the_first_format_need_not_know_where_its_shards_belong(tmp_path):
    """That cannot be worked out if the mesh has other ranks than the job, as in a pipeline."""
    folder = shutil.copytree(STORED / "checkpoint-1-sharded", tmp_path / "ckpt")
    index = folder / "step-000000001" / "rank-0" / "index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"size": 1}))
    state = DeferredState(Settings(folder, save_every=100, keep=3, overhead=None))
    found = state.find(read_resized=None)
    state.close()
    assert found.tensors["net.weight"].tolist() == SHARDED["weight"][:2]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["lightning", "hugging_face"])
def test_a_trainer_goes_on_from_the_planned_stop_of_an_earlier_release(tmp_path, framework):
    """Each was stopped after step 14, in its second epoch."""
    draws = importlib.import_module(f"tests.support.{framework}_draws")
    setup = draws.Setup(["stream"]) if framework == "lightning" else draws.Setup()
    sample = f"checkpoint-2-{framework.replace('_', '-')}-d1bfdae"
    shutil.copytree(STORED / sample, tmp_path / "out" / "_resilient")

    def train(folder):
        result = draws.train(setup, tmp_path / folder, events := Events())
        batches = [[part for part in e if type(part) is tuple] for e in events if e[0] == "batch"]
        return batches, result["head.weight"] if framework == "lightning" else result[0][0]

    (calm, expected), (batches, weights) = train("calm"), train("out")
    assert batches == calm[14:]
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)
