"""What a restore keeps beyond values, and what the first snapshot refuses."""

import logging
import random
import sys
import threading
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torchdata.stateful_dataloader import StatefulDataLoader

from elastic_agent import SnapshotStorage, State
from elastic_agent.cli.main import main as resilient
from elastic_agent.runtime.state import sharding
from tests.support.cluster import needs_fsdp
from tests.support.snapshots import mesh_of_one, through_disk, through_memory
from tests.support.training import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
on_both_routes = pytest.mark.parametrize("route", [through_memory, through_disk])


@pytest.fixture
def mesh():
    with mesh_of_one() as made:
        yield made


def test_what_the_script_holds_by_another_name_is_filled():
    held = []

    def build():
        held[:] = [[], {1}, numpy.zeros(2), random.Random(), numpy.random.default_rng()]
        held.extend([torch.Generator(), nn.Linear(1, 1), logging.getLogger("script")])
        return {"progress": {"deep": [{"held": tuple(held)}]}}

    def change(progress):
        losses, seen, counts, _, _, generator, _, _ = held
        losses.append(0.5), seen.clear(), seen.add(2), counts.fill(3), generator.manual_seed(4)

    def draws(losses, seen, counts, python, by_numpy, by_torch, net, logger):
        drawn = python.random(), by_numpy.random(), torch.rand(1, generator=by_torch).item()
        return losses, seen, counts.tolist(), drawn, net.weight.item(), logger

    old, new = through_memory(build, change)
    assert all(a is b for a, b in zip(new["progress"]["deep"][0]["held"], held, strict=True))
    assert draws(*held) == draws(*old["progress"]["deep"][0]["held"])


class Node:
    def __init__(self):
        self.following = self

    def __hash__(self):
        return 0


def test_objects_that_are_hashed_by_value_may_refer_to_each_other():
    _, new = through_memory(lambda: {"progress": {"node": Node()}}, lambda progress: None)
    assert new["progress"]["node"].following is new["progress"]["node"]


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise NotImplementedError

    def __reduce__(self):
        return ReadOnly, (dict(self),)


def test_what_must_not_be_changed_is_replaced():
    starts = []

    def build():
        starts.append({"path": Path(str(len(starts))), "options": ReadOnly(seed=len(starts))})
        return {"progress": dict(starts[-1])}

    _, new = through_memory(build, lambda progress: None)
    assert new["progress"] == starts[0]
    assert starts[1] == {"path": Path("1"), "options": {"seed": 1}}


def test_what_has_taken_the_place_of_a_constant_is_not_written_into_it():
    constants = []

    def build():
        constants[:] = [torch.zeros(2), []]
        zeros, empty = constants
        return {"progress": {"sum": zeros, "best": zeros, "seen": empty}}

    def change(progress):
        progress.update(sum=progress["sum"] + 1, best=progress["best"] + 2, seen=[3])

    progress = through_memory(build, change)[1]["progress"]
    assert [progress["sum"].tolist(), progress["best"].tolist()] == [[1, 1], [2, 2]]
    assert progress["seen"] == [3]
    assert constants[0].tolist() == [0, 0] and constants[1] == []


@on_both_routes
def test_a_parameter_that_a_dict_gets_later_is_still_the_modules(route):
    def change(progress, net):
        progress.update(weight=net.weight, row=net.weight.detach()[1], best=net.bias.clone())

    _, new = route(lambda: {"progress": {}, "net": nn.Linear(2, 2)}, change)
    progress, net = new.values()
    assert progress["weight"] is net.weight
    assert progress["row"].data_ptr() == net.weight[1].data_ptr()
    assert progress["best"].data_ptr() != net.bias.data_ptr()


def test_a_tensor_keeps_its_identity_when_it_has_grown_or_been_frozen():
    held = []

    def build():
        held[:] = [torch.zeros(0), nn.Parameter(torch.ones(1))]
        return {"progress": dict(enumerate(held))}

    def change(progress):
        progress[0].resize_(3).fill_(2), progress[1].requires_grad_(False)

    through_memory(build, change)
    assert held[0].tolist() == [2, 2, 2] and not held[1].requires_grad


def quantized_training(mesh):
    from torchao.optim import AdamW8bit  # It takes seconds to import.

    def build():
        net = nn.Linear(64, 64, bias=False)
        if mesh:
            net.weight = nn.Parameter(distribute_tensor(net.weight.detach(), mesh, [Shard(0)]))
        return {"net": net, "optimizer": AdamW8bit(net.parameters(), 1e-2)}

    def train(net, optimizer):
        (net.weight - 1).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()

    return build, train


def assert_trains_alike(train, old, new):
    [moments] = new["optimizer"].state.values()
    assert type(sharding.local_of(moments["exp_avg"])).__name__ == "OptimState8bit"
    train(**old), train(**new)
    assert torch.equal(*(sharding.local_of(objects["net"].weight) for objects in (old, new)))


@on_both_routes
@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_8_bit_optimizer_stays_one(route, mesh, is_sharded):
    build, train = quantized_training(mesh if is_sharded else None)
    assert_trains_alike(train, *route(build, train))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_8_bit_optimizer_stays_one_in_a_storage(tmp_path, mesh, is_sharded):
    build, train = quantized_training(mesh if is_sharded else None)
    train(**(old := build())), train(**old), train(**(new := build()))
    with SnapshotStorage(tmp_path) as storage:
        dcp.save(old, checkpoint_id="2", storage_writer=storage)
    with SnapshotStorage(tmp_path) as storage:
        dcp.load(new, storage_reader=storage)
    assert_trains_alike(train, old, new)


def test_a_storage_refuses_shards_that_it_could_not_load(tmp_path, mesh):
    whole = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4)
    refusal = pytest.raises(dcp.CheckpointException, match="weight is a ShardedTensor")
    with SnapshotStorage(tmp_path) as storage, refusal:
        dcp.save({"weight": whole}, checkpoint_id="1", storage_writer=storage)


def test_weights_that_a_subclass_only_wraps_can_be_exported(tmp_path, mesh):
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Wrapper

    def build():
        local = Wrapper(torch.rand(2, 2), LinearMMConfig(), torch.float8_e4m3fn)
        return {"weight": DTensor.from_local(local, mesh, [Shard(0)])}

    with State(tmp_path) as state:
        state.commit(state.restore(net=(old := build())) + 1)
    with State(tmp_path) as state:
        state.restore(net=(new := {}))
    assert resilient(["export", str(tmp_path), str(tmp_path / "net.pt")]) == 0
    values, restored = old["weight"].to_local()._tensor, new["weight"].to_local()
    assert type(restored) is Wrapper and torch.equal(restored._tensor, values)
    assert torch.equal(torch.load(tmp_path / "net.pt")["net"]["weight"], values)


@needs_fsdp
def test_a_dtensor_is_restored_although_no_object_has_its_mesh_at_the_start(mesh):
    def change(progress):
        progress["average"] = distribute_tensor(torch.arange(3.0), mesh, [Shard(0)])

    _, new = through_memory(lambda: {"progress": {}}, change)
    assert new["progress"]["average"].full_tensor().tolist() == [0, 1, 2]


class Unloadable(Exception):
    def __init__(self, first, second):
        super().__init__(first)


class DefinedLate:
    __module__ = "__main__"


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (threading.Lock, "cannot pickle '_thread.lock' object"),
        (lambda: lambda: 1, "local object"),
        (lambda: Unloadable(1, 2), "unpickling raises TypeError"),
        (DefinedLate, "defines DefinedLate only after the state is restored"),
    ],
)
def test_what_cannot_be_restored_is_refused_by_the_first_snapshot_that_has_it(
    tmp_path, monkeypatch, make, why
):
    progress = {}
    with State(tmp_path, save_every=1, overhead=None) as state:
        state.commit(state.restore(net=nn.Linear(1, 1), progress=progress) + 1)
        monkeypatch.setattr(sys.modules["__main__"], "DefinedLate", DefinedLate, raising=False)
        progress["deep"] = [make()]
        with pytest.raises(TypeError, match=f"^progress holds .* cannot be restored: .*{why}"):
            state.commit(2)
        progress.clear()
    assert 1 in checkpoints(tmp_path)


def fused_step(net, optimizer):
    net[5].weight.grad = torch.ones(1, 1)  # Of so many layers, this one is not sampled.
    optimizer.step()


@pytest.mark.parametrize(
    "change",
    [
        lambda net, _: nn.init.zeros_(net[5].weight),
        lambda net, _: [parameter.data.mul_(0.5) for parameter in net.parameters()],
        fused_step,
    ],
    ids=["in place", "through data", "by a fused optimizer"],
)
@pytest.mark.parametrize("given", [("net", "optimizer"), ("net",), ("optimizer",)], ids=str)
def test_weights_that_have_changed_since_the_last_commit_are_not_saved_as_that_step(
    tmp_path, capsys, change, given
):
    net = nn.Sequential(*(nn.Linear(1, 1) for _ in range(12)))
    objects = {"net": net, "optimizer": torch.optim.AdamW(net.parameters(), fused=True)}
    with State(tmp_path) as state:
        state.commit(state.restore(**{name: objects[name] for name in given}) + 1)
        change(*objects.values())
    assert "weights have changed since commit(1)" in capsys.readouterr().err
    assert checkpoints(tmp_path) == []


def test_a_step_of_foreach_on_dtensors_is_seen_and_one_of_another_model_is_not(tmp_path, mesh):
    def trainer():
        weight = nn.Parameter(distribute_tensor(torch.ones(2), mesh, [Shard(0)]))
        weight.grad = torch.ones_like(weight)
        return torch.optim.AdamW([weight], foreach=True)

    for folder, is_ours in (("ours", True), ("another", False)):
        with State(tmp_path / folder) as state:
            state.commit(state.restore(optimizer=(optimizer := trainer())) + 1)
            (optimizer if is_ours else trainer()).step()
    assert (checkpoints(tmp_path / "ours"), checkpoints(tmp_path / "another")) == ([], [1])


def batches_and_noise(folder, last, order, *, by_storage=False):
    """Go on until step `last`, in epochs of 4 steps. Return what each step has drawn."""
    torch.manual_seed(0)
    data, generator = list(range(8)), torch.Generator().manual_seed(1)
    sampler = torch.utils.data.DistributedSampler(data, 1, 0)
    options = {
        "plain": {},
        "shuffled": {"shuffle": True},
        "own generator": {"shuffle": True, "generator": generator},
        "set_epoch": {"sampler": sampler},
    }
    loader, progress = StatefulDataLoader(data, 2, **options[order]), {"epoch": 0}
    objects, drawn = {"loader": loader, "progress": progress}, {}
    with (SnapshotStorage if by_storage else State)(folder, overhead=None) as state:
        step = state.step if by_storage else state.restore(**objects, generator=generator)
        if by_storage and step:
            dcp.load(objects, storage_reader=state)
        while step < last:
            sampler.set_epoch(progress["epoch"])
            for batch in loader:
                drawn[step], step = (batch.tolist(), torch.rand(1).item()), step + 1
                if by_storage:
                    dcp.save(objects, checkpoint_id=str(step), storage_writer=state)
                else:
                    state.commit(step)
                if step == last:
                    break
            else:
                progress["epoch"] += 1
    return drawn


@pytest.mark.parametrize("order", ["plain", "shuffled", "own generator", "set_epoch"])
@pytest.mark.parametrize("stop", [4, 6], ids=["at an epoch's end", "within an epoch"])
def test_a_resumed_data_loader_shifts_no_random_numbers(tmp_path, order, stop):
    resumed = batches_and_noise(tmp_path, stop, order) | batches_and_noise(tmp_path, 11, order)
    assert resumed == batches_and_noise(None, 11, order)


def test_nor_does_it_in_a_storage(tmp_path):
    parts = [batches_and_noise(tmp_path, last, "plain", by_storage=True) for last in (6, 11)]
    assert parts[0] | parts[1] == batches_and_noise(None, 11, "plain")


def test_a_snapshot_does_not_start_a_data_loader():
    old, new = through_memory(lambda: {"loader": StatefulDataLoader(range(4))}, lambda loader: None)
    assert old["loader"]._iterator is None and len(list(new["loader"])) == 4


@pytest.mark.parametrize("integer", [numpy.int64, numpy.uint8, torch.tensor])
def test_a_step_may_be_any_kind_of_integer(tmp_path, integer):
    with State(tmp_path / "state", save_every=numpy.int64(5), keep=numpy.int32(2)) as state:
        state.restore()
        state.commit(integer(7))
        with pytest.raises(TypeError, match=r"the step is 8.0. Give an integer"):
            state.commit(8.0)
    with SnapshotStorage(tmp_path / "storage") as storage:
        storage.is_due(integer(7))
        dcp.save({"a": 1}, storage_writer=storage)
    assert checkpoints(tmp_path / "state") == checkpoints(tmp_path / "storage") == [7]
