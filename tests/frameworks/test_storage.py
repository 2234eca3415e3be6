"""`SnapshotStorage` with no agent, where only its checkpoints remain."""

import os
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from elastic_agent import SnapshotStorage, State
from elastic_agent.runtime.state import StateLostError
from tests.support.cluster import needs_fsdp
from tests.support.training import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state_at(step):
    return {"net": {"weight": torch.full((2, 3), float(step))}, "loop": {"step": step, "of": b"x"}}


def is_at(state, step):
    return state["loop"]["step"] == step and bool((state["net"]["weight"] == step).all())


def test_it_saves_at_its_interval_and_torch_alone_can_read_that(tmp_path):
    storage = SnapshotStorage(tmp_path, save_every=4, overhead=None)
    assert storage.step == 0
    for step in range(1, 11):
        if storage.is_due(step) or step == 10:
            dcp.save(state_at(step), storage_writer=storage)
    drawn = torch.rand(1)
    storage.close()
    assert checkpoints(tmp_path) == [4, 8, 10]

    storage = SnapshotStorage(tmp_path)
    dcp.load(state := state_at(0), storage_reader=storage)
    assert storage.step == 10 and is_at(state, 10) and torch.rand(1) == drawn
    storage.close()
    dcp.load(state := state_at(0), checkpoint_id=tmp_path / "step-000000008")
    assert is_at(state, 8)


def test_a_save_may_name_its_step_in_place_of_asking(tmp_path):
    storage = SnapshotStorage(tmp_path, save_every=20, overhead=None)
    for step in (10, 20, 20, 30):
        dcp.save(state_at(step), checkpoint_id=f"run2/step-{step}", storage_writer=storage)
    storage.close()
    assert checkpoints(tmp_path) == [20, 30]


@pytest.mark.parametrize(
    "second",
    [
        {"optimizer": torch.ones(1)},
        state_at(6),
        state_at(5) | {"net": {"weight": torch.ones(2, 3)}},
    ],
    ids=["other keys", "other values", "another tensor"],
)
@pytest.mark.parametrize("options", [{}, {"checkpoint_id": "optimizer/5"}], ids=["asked", "named"])
def test_a_second_save_of_one_step_is_refused_unless_it_is_the_same(tmp_path, second, options):
    with SnapshotStorage(tmp_path) as storage:
        storage.is_due(5)
        dcp.save(state_at(5), storage_writer=storage)
        torch.rand(1)
        dcp.save(state_at(5), storage_writer=storage, **options)
        with pytest.raises(CheckpointException, match="Put all of the state into one save"):
            dcp.save(second, storage_writer=storage, **options)
    with SnapshotStorage(tmp_path) as storage:
        dcp.load(state := state_at(0), storage_reader=storage)
    assert is_at(state, 5)


def test_a_sparse_tensor_is_filled_and_one_inside_a_value_keeps_its_strides(tmp_path):
    state = {"pair": (torch.ones(2, 3).T, 1), "sparse": torch.eye(2).to_sparse()}
    with SnapshotStorage(tmp_path) as storage:
        dcp.save(state, checkpoint_id="1", storage_writer=storage)
    state = {"pair": (), "sparse": (sparse := torch.zeros(2, 2).to_sparse())}
    with SnapshotStorage(tmp_path) as storage:
        dcp.load(state, storage_reader=storage)
    assert state["pair"][0].stride() == (1, 3) and sparse.to_dense().tolist() == [[1, 0], [0, 1]]


def test_each_misuse_is_named(tmp_path):
    def refused(text, function, **options):
        with pytest.raises(CheckpointException, match=re.escape(text)):
            function(state_at(0), **options)

    storage = SnapshotStorage(tmp_path)
    refused("Call storage.is_due(step) before it", dcp.save, storage_writer=storage)
    refused("there is nothing to load", dcp.load, storage_reader=storage)
    refused(
        "not async_save()",
        lambda state: dcp.async_save(state, checkpoint_id="1", storage_writer=storage).result(),
    )
    dcp.save(state_at(5), checkpoint_id="5", storage_writer=storage)
    storage.close()
    with pytest.raises(RuntimeError, match="are closed"):
        storage.is_due(6)

    storage = SnapshotStorage(tmp_path)
    with pytest.raises(ValueError, match="step 1 follows step 5"):  # The script has not loaded.
        storage.is_due(1)
    storage.close()


OTHER_SHARDS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, elastic_agent
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo")
mesh, whole = init_device_mesh("cpu", (dist.get_world_size(),)), torch.arange(35.0).view(5, 7)
storage = elastic_agent.SnapshotStorage("ckpt")
state = {"w": distribute_tensor(whole * (not storage.step), mesh, [Shard(int(sys.argv[1]))])}
if storage.step:
    dcp.load(state, storage_reader=storage)
    assert torch.equal(state["w"].full_tensor(), whole)
else:
    dcp.save(state, checkpoint_id="7", storage_writer=storage)
storage.close()
dist.destroy_process_group()
"""


@pytest.mark.long
@needs_fsdp
def test_shards_are_cut_anew_for_more_ranks_and_are_never_loaded_in_part(cluster):
    script = cluster.write("shards.py", OTHER_SHARDS)

    def run(ranks, dim):
        line = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
        return cluster.torchrun(*line, script, dim)

    assert run(2, 0).wait() == 0
    more = run(3, 1)
    assert more.wait() == 0 and "restored step 7" in more.output
    run(2, 1).says("w was sharded in another way in step 7")


def test_it_takes_over_a_run_that_has_saved_without_it(tmp_path, capsys):
    for step in (8, 24, 32):
        dcp.save(state_at(step), checkpoint_id=tmp_path / f"step-{step}")
    os.truncate(tmp_path / "step-32" / "__0_0.distcp", 100)
    with SnapshotStorage(tmp_path, keep=1) as storage:
        dcp.load(state := state_at(0), storage_reader=storage)
        assert storage.step == 24 and is_at(state, 24)
        dcp.save(state_at(25), checkpoint_id="step-25", storage_writer=storage)
    assert re.findall(r"(step-\d+) is incomplete", capsys.readouterr().err) == ["step-32"]
    assert checkpoints(tmp_path) == [8, 24, 25, 32]
    with SnapshotStorage(tmp_path) as storage:
        assert storage.step == 25


def test_a_state_does_not_start_from_0_beside_such_checkpoints(tmp_path):
    dcp.save(state_at(24), checkpoint_id=tmp_path / "step-24")
    with pytest.raises(StateLostError, match="step-24, which another program has saved"):
        State(tmp_path).restore()
