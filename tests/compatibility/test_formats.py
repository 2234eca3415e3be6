"""What a release has stored opens, whole, in every later one. Never change what is in `stored`."""

import contextlib
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from elastic_agent import SnapshotStorage, State
from elastic_agent.cli.main import main as resilient
from elastic_agent.runtime.state.deferred import DeferredState
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.workers.warm.recipe import SharedRecipe
from rendezvous.errors import RecordError
from rendezvous.records.account import LastSeen
from rendezvous.records.agents import AgentRecord, Claim, Election, Report, RoundProgress, Seat
from rendezvous.records.job import Delivered, Event, Job, Recent, WaitReason
from rendezvous.records.nodes import Exclusion, NodeHistory, NodeRecord, Request
from rendezvous.store import Put
from rendezvous.version import VERSION
from tests.checkpoints.test_one_rank import count_to
from tests.frameworks.test_storage import is_at, state_at
from tests.support import observed
from tests.support.etcd import keys_of, write
from tests.support.resumes import Events

STORED = Path(__file__).with_name("stored")
# A sample is named for its format. Those with no commit in the name are the format's first.
JOB, LATER_JOB = (
    json.loads((STORED / name).read_text()) for name in ("job-1.json", "job-1-d1bfdae.json")
)
KINDS = {
    "job": Job,
    "arbiter": Election,
    "members": AgentRecord,
    "seats": Seat,
    "claims": Claim,
    "reports": Report,
    "excluded": Exclusion,
    "events": Event,
    "pulses": RoundProgress,
    "requests": Request,
    "recipes": SharedRecipe,
    "progress": WaitReason,
    "delivered": Delivered,
    "recent": Recent,
    "nodes": NodeRecord,
    "last-seen": LastSeen,
}
# These meant something only while the agents that wrote them were alive.
DROPPED = {"job": {"secret"}, "members": {"secret", "beacon_port", "echo_port", "meeting_port"}}
DROPPED["job"].add("time_lost")  # the sum of the events' own
# These are migrated, which has its own tests below.
NODE_LISTS = {"blamed", "suspects", "failing", "passed_over", "excluded_for", "stragglers"}
MERGED = {*NODE_LISTS, "order", "slow", "other_outputs"}


def is_within(part, whole):
    if isinstance(part, dict):
        kept = part.keys() - MERGED - ({"suspended"} if "kind" in part else set())
        return all(key in whole and is_within(part[key], whole[key]) for key in kept)
    return part == whole


@pytest.mark.parametrize("sample", [JOB, LATER_JOB], ids=["first", "d1bfdae"])
def test_no_field_of_a_record_is_lost_and_no_secret_is_written_back(sample):
    for key, value in sample.items():
        kind = key.partition("/")[0]
        written = json.loads(KINDS[kind].decode(key, json.dumps(value).encode()).encode())
        dropped = DROPPED.get(kind, set())
        assert is_within({name: value[name] for name in value.keys() - dropped}, written), key
        assert dropped.isdisjoint(written)


def test_the_six_lists_of_nodes_become_one_history_for_each():
    slow = {"node": "e", "seat": 1, "rank": 9, "round": 1, "goes_with": "node"}
    stored = LATER_JOB["job"] | {
        "blamed": "c",
        "suspects": ["d", "b", "c"],
        "failing": {"c": {"times": 2, "has_trained": True}},
        "passed_over": ["e"],
        "stragglers": [slow],
    }
    job = Job.decode("job", json.dumps(stored).encode())
    assert job.suspects == ("d", "b", "c")
    assert job.nodes == {
        "d": NodeHistory(times_blamed=1),
        "b": NodeHistory(times_blamed=1, excluded_for={"seat": 1, "fingerprint": "b8883e21ee2b"}),
        "c": NodeHistory(
            times_blamed=1, crashed_last_round=True, early_failures=2, has_trained=True
        ),
        "e": NodeHistory(is_passed_over=True, stragglers=[slow]),
    }
    assert Job.decode("job", job.encode()) == job
    with pytest.raises(RecordError, match="corrupt"):
        Job.decode("job", json.dumps(stored | {"failing": ["c"]}).encode())


@pytest.mark.parametrize(
    ("flags", "reason", "order"),
    [
        ({"signal": 15}, "signal", None),
        ({"slow": True}, "straggler", None),
        ({"suspended": True}, "suspended", None),
        ({"suspended": True, "error": "the job was requeued"}, "requeued", None),
        ({"other_outputs": True}, "other_outputs", None),
        ({"order": "drain"}, "drain", "drain"),
        ({"kind": "node_lost", "order": "mark-dead"}, "mark-dead", "mark-dead"),
        ({"kind": "crash"}, None, None),
    ],
)
def test_the_flags_of_a_planned_stop_become_one_reason(flags, reason, order):
    stored = LATER_JOB["job"] | {"cause": {"kind": "preempted", "slow": False, **flags}}
    job = Job.decode("job", json.dumps(stored).encode())
    assert (job.cause.stop_reason, job.cause.order) == (reason, order)
    assert Job.decode("job", job.encode()) == job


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
    history = observed.history(cluster)
    assert (history["phase"], history["faults_by_node"]) == ("abandoned", {"b": {"hardware": 1}})
    assert {kind: history["account"][kind] for kind in seconds} == pytest.approx(seconds, abs=0.002)
    assert cluster.status()["version"] == "0.1.0"

    cluster.conf = "submission=stored"
    assert cluster.start("b").wait() == 200
    cluster.start("a"), cluster.start("c")
    assert cluster.nodes(3) == ["a", "c"]
    assert (cluster.status()["budget_used"], cluster.status()["version"]) == (2, VERSION)
    resumed = observed.history(cluster)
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
