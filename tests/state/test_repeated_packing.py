"""A `Packer` reuses what it has worked out, and still gives the snapshot that a new one would."""

import copy
import dataclasses
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from elastic_agent.runtime.checkpoints.structure import STRUCTURE, Reference, Unpickler
from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.state.packing import Packer
from tests.support.snapshots import mesh_of_one


@dataclasses.dataclass
class Box:
    value: object


@pytest.fixture(scope="module")
def meshes():
    with mesh_of_one() as mesh:
        yield [mesh, DeviceMesh("cpu", [0], mesh_dim_names=("other",))]


def training():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    objects = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    train(**objects)
    return objects


def train(model, optimizer):
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.9


def arguments(*args):
    return args


def contents(packed):
    """Return all that a reader can find in a snapshot, as text."""

    def tensor_for(fields):
        reference = Reference.of(fields)
        # A mesh's pickle changes as torch caches things in it, so only its digest is compared.
        return vars(reference) | {"mesh": reference.mesh and reference.mesh[0]}

    class Reader(Unpickler):
        def find_class(self, module, name):  # Tensor subclasses cannot be built from text.
            if name.startswith("_rebuild"):
                return arguments
            return super().find_class(module, name)

    reader = Reader(bytes_of(packed.tensors[STRUCTURE]), tensor_for)
    tensors = [
        (name, packed.entries[name], tensor.dtype, tensor.requires_grad, tensor.tolist())
        for name, tensor in packed.tensors.items()
        if name != STRUCTURE
    ]
    return repr((reader.load(), reader.load(), tensors, list(packed.entries), packed.state_names))


def states_of(packed):
    return bytes(bytes_of(packed.tensors[STRUCTURE])[: packed.states_size])


def change_at_random(objects, meshes, rng):
    """Change one thing about one tensor, so that no other change gives it away."""
    held, model = objects["held"], objects["model"]
    key, other_key = rng.choices(list(held), k=2)
    old, other = held[key], held[other_key]
    is_plain = type(old) in (torch.Tensor, nn.Parameter) and old.layout == torch.strided
    tensor = old if is_plain and old.dim() == 2 and not old.is_meta else torch.rand(2, 2)
    values = tensor.detach()

    def put(value):
        held[key] = value

    def set_data(data):
        tensor.requires_grad_(False).data = data
        put(tensor)

    def shard(local=None, mesh=None, placements=None, **whole):
        like = old if type(old) is DTensor else DTensor.from_local(torch.rand(2, 2), meshes[0])
        local = like.to_local().detach() if local is None else local
        whole = {"shape": like.shape, "stride": like.stride()} | whole
        put(
            DTensor.from_local(
                local, mesh or like.device_mesh, placements or like.placements, **whole
            )
        )

    changes = [
        lambda: values.copy_(torch.rand(values.shape)),
        lambda: put(torch.rand(2, 2)),
        lambda: put(other),
        lambda: put(other.detach() if torch.is_tensor(other) else 1),
        lambda: put(nn.Parameter(values, requires_grad=tensor.requires_grad)),
        lambda: put(rng.choice(list(model.parameters()))),
        lambda: put(Box(old)),
        lambda: put(torch.eye(2).to_sparse()),
        lambda: put(torch.empty(2, 2, device="meta")),
        lambda: put(torch._neg_view(values)),
        lambda: put(values.untyped_storage()),
        lambda: set_data(values.clone()),
        lambda: set_data(values.t()),
        lambda: set_data(values[:1]),
        lambda: set_data(torch.rand(2, 2).to(rng.choice([torch.float16, torch.bfloat16]))),
        lambda: set_data(torch.rand(rng.choice([2, 3]), 2, 2)[rng.choice([0, 1])]),
        lambda: tensor.requires_grad_(not tensor.requires_grad),
        lambda: setattr(tensor, "note", rng.choice([1, [2], torch.rand(1)])),
        lambda: vars(tensor).clear(),
        lambda: shard(mesh=rng.choice(meshes)),
        lambda: shard(placements=[rng.choice([Shard(0), Shard(1), Replicate(), Partial()])]),
        lambda: shard(local=torch.rand(2, 2).t()),
        lambda: shard(shape=torch.Size((rng.choice([2, 3]), 2))),
        lambda: shard(stride=rng.choice([(2, 1), (1, 2)])),
        lambda: held.update({rng.choice("abcdef"): held.pop(key)}),
        lambda: held.update({rng.choice("abcdef"): torch.rand(2, 2)}),
        lambda: len(held) > 1 and held.pop(key),
        lambda: setattr(model, rng.choice("xy"), nn.Parameter(torch.rand(2, 2))),
        lambda: model.register_buffer("z", rng.choice([None, values])),
    ]
    rng.choice(changes)()


@pytest.mark.parametrize("seed", range(12))
def test_after_any_change_the_snapshot_is_that_of_a_packer_that_has_not_packed(seed, meshes):
    rng = random.Random(seed)
    held = {"a": torch.rand(2, 2), "b": torch.rand(2, 2)}
    objects = {"model": nn.Linear(2, 2), "held": held}
    packer, unused = Packer(objects), [Packer(objects) for _ in range(80)]
    for fresh in unused:
        change_at_random(objects, meshes, rng)
        fresh.originals = copy.copy(packer.originals)
        packed = packer.pack(objects)
        assert contents(packed) == contents(fresh.pack(objects))
        assert states_of(packer.pack(objects)) == states_of(packed)


def test_an_alias_is_told_from_the_tensor_itself():
    weight, packer = torch.rand(2), Packer({})
    for second in (weight, weight.detach(), weight):
        objects = {"held": {"pair": Box([weight, second])}}
        assert contents(packer.pack(objects)) == contents(Packer({}).pack(objects))


def test_a_state_that_is_changed_back_gives_its_first_bytes_again():
    weight = torch.rand(2, 2)
    objects = {"held": {"whole": weight, "row": weight[0], "again": weight}}
    packer = Packer(objects)
    first = states_of(packer.pack(objects))
    objects["held"]["row"].requires_grad = True
    assert states_of(packer.pack(objects)) != first
    objects["held"]["row"].requires_grad = False
    assert states_of(packer.pack(objects)) == first


def test_training_keeps_the_entries_although_the_pickles_vary():
    trained, progress = training(), {"log": "x" * 5000}
    objects = trained | {"progress": progress}
    packer = Packer(objects)
    first = packer.pack(objects).entries
    for length in (5010, 0):
        train(**trained)
        progress["log"] = "x" * length
        entries = packer.pack(objects).entries
        assert list(entries) == list(first)
        assert all(entries[name] is first[name] for name in first)


def test_a_packer_keeps_no_tensor_alive_and_a_snapshot_keeps_its_values(meshes):
    sharded = DTensor.from_local(torch.ones(2), meshes[0], [Shard(0)])
    held = {"plain": torch.ones(2), "sharded": sharded, "noted": torch.ones(2)}
    held["noted"].note = torch.ones(2)
    tensors = [held["plain"], sharded._local_tensor, held["noted"], held["noted"].note]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    packer = Packer({})
    gc.disable()
    try:
        packer.pack({"held": held})
        packed = packer.pack({"held": held})
        held["plain"].data = torch.zeros(2)
        del held, sharded, tensors
        assert packed.tensors["held.plain"].tolist() == [1, 1]
        del packed
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()
