"""Nobody reads every rank's index to name a checkpoint, or to load it on other ranks."""

import errno
import os
import random
import re
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from elastic_agent import SnapshotStorage, State
from elastic_agent.cli.main import main as resilient
from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.metadata import write_metadata
from elastic_agent.runtime.checkpoints.parts import Checkpoint
from elastic_agent.runtime.checkpoints.resized import Resized
from elastic_agent.runtime.threads import in_thread
from tests.checkpoints.faulty_disk import failing
from tests.support.simulated_ranks import Piece, Split, save, saver_for, snapshot_of
from tests.support.training import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WEIGHT = torch.arange(48.0).view(16, 3)
FIRST = "step-000000001"


def sharded(size):
    return [
        {"net": {"weight": Split(0, rank, size).of("net.weight", WEIGHT)}} for rank in range(size)
    ]


def loaded_by_torch(step):
    dcp.load(state := {"net": {"weight": torch.zeros(16, 3)}}, checkpoint_id=step)
    return state["net"]["weight"]


@pytest.fixture
def indexes_read(monkeypatch):
    ranks, real = set(), files.read_index
    monkeypatch.setattr(files, "read_index", lambda at, rank: ranks.add(rank) or real(at, rank))
    return ranks


def test_a_step_is_named_and_old_ones_are_deleted_without_other_ranks_indexes(
    tmp_path, indexes_read
):
    for step in (1, 2, 3):
        save(tmp_path, sharded(4), step, keep=2)
    assert (checkpoints(tmp_path), indexes_read) == ([2, 3], {0})


@pytest.mark.parametrize("name", ["rank-2/index.json", "__2_0.distcp"])
def test_a_step_with_another_ranks_file_cut_short_does_not_count_towards_keep(tmp_path, name):
    for step in (1, 2):
        save(tmp_path, sharded(4), step, keep=2)
    os.truncate(tmp_path / "step-000000002" / name, 10)
    save(tmp_path, sharded(4), 3, keep=2)
    assert checkpoints(tmp_path) == [1, 2, 3]


def test_nor_does_one_with_another_ranks_index_zeroed(tmp_path):
    for step in (1, 2):
        save(tmp_path, sharded(4), step, keep=2)
    index = tmp_path / "step-000000002" / "rank-2" / "index.json"
    index.write_bytes(bytes(index.stat().st_size))
    save(tmp_path, sharded(4), 3, keep=2)
    assert checkpoints(tmp_path) == [1, 2, 3]


def test_a_tensor_that_rank_0_lacks_is_found(tmp_path):
    own = [{f"rng{rank}": Piece(f"rng{rank}", torch.tensor([rank]))} for rank in range(3)]
    save(tmp_path, [state | rng for state, rng in zip(sharded(3), own, strict=True)])
    tensors = Resized(Checkpoint(tmp_path / FIRST)).tensors
    assert [tensors[f"rng{rank}",].read().item() for rank in range(3)] == [0, 1, 2]


def test_a_new_rank_reads_the_indexes_of_its_shards_and_of_one_rank_that_differed(
    tmp_path, indexes_read
):
    states = [state | {"position": rank} for rank, state in enumerate(sharded(16))]
    save(tmp_path, states)
    saved = Resized(Checkpoint(tmp_path / FIRST))
    assert [saved.differing_keys(name) for name in ("net", "position")] == [[], [""]]
    assert saved.tensor("net.weight").read([10, 0], [2, 3]).equal(WEIGHT[10:12])
    assert indexes_read == {0, 1, 10, 11}


def random_job(seed):
    """Return the whole tensors, the states by rank, and the keys in which the ranks differ."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shards, replicas = chance.randint(2, 4), chance.randint(1, 2)
    shapes = [(chance.choice([1, 5]), chance.choice([4, 5])) for _ in range(4)]
    tensors = {f"t{n}": torch.rand(shape, generator=generator) for n, shape in enumerate(shapes)}
    dims = {key: chance.randrange(2) for key in tensors}
    states = []
    for rank in range(shards * replicas):
        cycle = Namespace(inner=Piece("inner", torch.ones(2)))
        cycle.itself = cycle
        state = {k: Split(dims[k], rank % shards, shards).of(k, t) for k, t in tensors.items()}
        states.append(state | {"mean": Piece("mean", torch.zeros(2)), "lr": 0.1, "cycle": cycle})
    differing = chance.sample(["mean", "lr", "cycle", "extra", "t0"], chance.randint(0, 3))
    for key in differing:
        rank = chance.randrange(1, len(states))
        if key == "mean":
            states[rank][key] = Piece(key, torch.ones(2))
        elif key == "cycle":
            states[rank][key].inner = Piece("inner", torch.zeros(2))
        elif key != "t0":
            states[rank][key] = 0.2
        elif replicas == 2:  # A replica of rank 0's shard has drifted.
            states[shards][key] = Split(dims[key], 0, shards).of(key, tensors[key] + 1)
        else:  # One rank has a tensor of another shape, as a stage of a pipeline may.
            states[rank]["t0"] = Piece("t0", torch.zeros(7))
            del tensors["t0"]
    return tensors, [{"net": state} for state in states], set(differing)


@pytest.mark.parametrize("seed", range(20))
def test_our_reader_and_torchs_find_what_the_ranks_have_saved(tmp_path, seed):
    tensors, states, differing = random_job(seed)
    save(tmp_path, states).add_metadata()
    checkpoint = Checkpoint(tmp_path / FIRST)
    assert (checkpoint.part(0).index["summary"] is None) == ("t0" in differing)
    saved = Resized(checkpoint)
    assert set(saved.differing_keys("net")) == differing
    for key, tensor in tensors.items():
        assert saved.tensor(key).read().equal(tensor)
        assert saved.tensor(key).read([0, 1], [1, 2]).equal(tensor[:1, 1:3])

    wanted = {"net": {key: torch.zeros_like(t) for key, t in tensors.items()} | {"lr": 0.0}}
    expected = {"net": tensors | {"lr": 0.1}}
    for rank, state in enumerate(states):
        if any(state["net"]["mean"].data):
            wanted[f"rank-{rank}"] = {"net": {"mean": torch.zeros(2)}}
            expected[f"rank-{rank}"] = {"net": {"mean": torch.ones(2)}}
    dcp.load(wanted, checkpoint_id=checkpoint.folder)
    torch.testing.assert_close(wanted, expected, rtol=0, atol=0)


def test_a_state_that_cannot_be_summarized_is_saved_without_a_summary(tmp_path):
    save(tmp_path, [{"too long for repr": 10**5000}] * 2)
    assert Checkpoint(tmp_path / FIRST).part(0).index["summary"] is None


@pytest.mark.parametrize("user", ["State", "SnapshotStorage", "export"])
def test_a_step_whose_job_was_killed_before_the_metadata_is_used_and_completed(
    tmp_path, capsys, user
):
    folder, net = tmp_path / "ckpt", {"weight": torch.zeros(16, 3)}
    with State(folder) as state:
        state.commit(state.restore(net={"weight": WEIGHT}) + 1)
    if user != "State":
        save(folder, sharded(4))
    (folder / FIRST / ".metadata").unlink(missing_ok=True)
    (folder / FIRST / ".draft-0").write_bytes(b"half")
    assert files.looks_whole(folder / FIRST)

    if user == "State":
        with State(folder) as state:
            assert state.restore(net=net) == 1
    elif user == "SnapshotStorage":
        with SnapshotStorage(folder) as storage:
            dcp.load({"net": net}, storage_reader=storage)
            dcp.save({"net": net}, checkpoint_id="2", storage_writer=storage)
    else:
        assert resilient(["export", str(folder), str(tmp_path / "weights.pt")]) == 0
        net = torch.load(tmp_path / "weights.pt", weights_only=True)["net"]
    assert net["weight"].equal(WEIGHT) and loaded_by_torch(folder / FIRST).equal(WEIGHT)
    assert files.looks_whole(folder / FIRST) and not (folder / FIRST / ".draft-0").exists()
    assert "warning" not in capsys.readouterr().err


def test_snapshot_storage_passes_over_a_step_with_a_torn_part_of_another_rank(tmp_path):
    for step in (1, 2):
        save(tmp_path, sharded(4), step)
    os.truncate(tmp_path / "step-000000002" / "__3_0.distcp", 10)
    with SnapshotStorage(tmp_path) as storage:
        assert storage.step == 1


def test_snapshot_storage_passes_over_a_step_in_which_its_last_load_found_wrong_bytes(tmp_path):
    for step in (1, 2):
        save(tmp_path, sharded(4), step)
    data = tmp_path / "step-000000002" / "__3_0.distcp"
    data.write_bytes(data.read_bytes().replace(WEIGHT[12:].numpy().tobytes(), bytes(48)))
    with SnapshotStorage(tmp_path) as storage, pytest.raises(dcp.CheckpointException):
        dcp.load({"net": {"weight": torch.zeros(16, 3)}}, storage_reader=storage)
    with SnapshotStorage(tmp_path) as storage:
        assert storage.step == 1


def test_the_metadata_gives_way_to_the_last_save_which_then_adds_it(tmp_path):
    save(tmp_path, sharded(4))
    saver, listed = saver_for(tmp_path, None, 0, 1), sorted(os.listdir(tmp_path / FIRST))
    last, _ = saver.agree_on_last([], 1, None)
    saver.add_metadata()
    assert sorted(os.listdir(tmp_path / FIRST)) == listed
    last.add_last_metadata()
    assert loaded_by_torch(tmp_path / FIRST).equal(WEIGHT)


def test_metadata_that_cannot_be_written_is_a_warning_and_the_next_save_adds_it(tmp_path, capsys):
    saver, full = save(tmp_path, sharded(4)), OSError(errno.ENOSPC, "No space left on device")
    with failing(tmp_path, lambda _, path: ".draft" in path, full):
        saver.add_metadata()
    assert re.search(r"cannot write torch's \.metadata.*No space", capsys.readouterr().out)
    save(tmp_path, sharded(4), 2).add_metadata()
    assert loaded_by_torch(tmp_path / FIRST).equal(WEIGHT)


def test_two_writers_of_the_metadata_both_succeed(tmp_path):
    save(tmp_path, sharded(4))
    write_metadata(tmp_path / FIRST, between_ranks=lambda: write_metadata(tmp_path / FIRST))
    assert loaded_by_torch(tmp_path / FIRST).equal(WEIGHT)


def test_metadata_never_lands_in_a_step_that_was_saved_again_meanwhile(tmp_path):
    save(tmp_path, sharded(1))
    with pytest.raises(FileNotFoundError):
        write_metadata(tmp_path / FIRST, lambda: save(tmp_path, [*sharded(1), *sharded(1)]))
    assert files.lacks_metadata(tmp_path / FIRST)


def test_a_save_whose_digests_exceed_the_stores_limit_for_a_value_is_published(tmp_path):
    """A digest includes the shape, so with 32 dimensions it takes fewer than 170,000 tensors."""
    server, piece = dist.TCPStore("127.0.0.1", 0, is_master=True), torch.ones([1] * 32)
    snapshot = snapshot_of({"net": {"weight": Piece("net.weight", piece)}})
    for number in range(60_000):
        snapshot.entries[str(number)] = snapshot.entries["net.weight"]
        snapshot.data[str(number)] = snapshot.data["net.weight"]
    assert sum(map(len, snapshot.digests(snapshot.entries).values())) > 8 << 20
    savers = [saver_for(tmp_path, ("127.0.0.1", server.port), rank, 2) for rank in (0, 1)]
    other = in_thread(lambda: savers[1].save("save", 1, snapshot_of({"net": {}})))
    savers[0].save("save", 1, snapshot)
    other.result(60)
    assert checkpoints(tmp_path) == [1]
