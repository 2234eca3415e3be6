"""A disk that fails costs no checkpoint. Only damage does, and damage pushes out no good one."""

import errno
import json
import os
import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from elastic_agent import State
from elastic_agent.cli.main import main as resilient
from elastic_agent.runtime.checkpoints import files
from elastic_agent.runtime.checkpoints.claim import Claim
from elastic_agent.runtime.checkpoints.folder import Folder, writer_name
from elastic_agent.runtime.checkpoints.parts import Checkpoint, MismatchError
from elastic_agent.runtime.errors import DamageError, DiskError, SaveError
from elastic_agent.runtime.frameworks.dcp_checkpoints import DistributedCheckpoints
from elastic_agent.runtime.frameworks.framework_checkpoints import agree_on_newest
from elastic_agent.runtime.frameworks.hugging_face_checkpoints import TrainerCheckpoints
from elastic_agent.runtime.frameworks.lightning_checkpoints import LightningCheckpoints
from elastic_agent.runtime.state import disk_access, ownership
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.store_collectives import StoreCollectives
from tests.checkpoints.faulty_disk import each_access_failing, failing
from tests.support.cluster import until

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def train(folder, steps, keep=3, each=lambda step: None):
    """Return the step that is restored."""
    state, seen = State(folder, save_every=10, keep=keep, overhead=None), {"sum": torch.zeros(2)}
    try:
        first = state.restore(seen=seen)
        assert seen["sum"].tolist() == [first, first]
        for step in range(first + 1, steps + 1):
            seen["sum"] += 1
            each(step)
            state.commit(step)
    finally:
        state.close()
    return first


def steps_in(folder):
    return [saved.step for saved in Folder(folder).checkpoints()]


def test_no_single_error_in_a_restore_costs_a_checkpoint(tmp_path, capsys):
    train(tmp_path, 20)
    assert set(each_access_failing(tmp_path, lambda: train(tmp_path, 20))) == {20}
    assert "warning" not in capsys.readouterr().err


def test_a_disk_that_fails_for_good_in_a_restore_is_named(tmp_path):
    train(tmp_path, 20)
    outcomes = list(each_access_failing(tmp_path, lambda: train(tmp_path, 20), for_good=True))
    restored = outcomes.index(20)  # From here on the disk fails in `close`, with nothing to save.
    assert restored and set(outcomes[restored:]) == {20}
    for outcome in outcomes[:restored]:
        assert isinstance(outcome, DiskError) and "Stale file handle" in str(outcome)


def test_no_single_error_fails_a_save(tmp_path):
    def save():
        shutil.rmtree(folder := tmp_path / "ckpt", ignore_errors=True)
        return train(folder, 1)

    for outcome in each_access_failing(tmp_path / "ckpt" / ".partial", save):
        assert (outcome, steps_in(tmp_path / "ckpt")) == (0, [1])


@pytest.mark.parametrize("name", ["about.json", "index.json", ".metadata", "__0_0.distcp"])
@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    ],
    ids=["permission", "memory", "torch's memory"],
)
def test_a_file_that_cannot_be_read_is_not_torn(tmp_path, capsys, name, error):
    train(tmp_path, 20)

    def fails(_, path):
        return "step-000000020" in path and path.endswith(name)

    with failing(tmp_path, fails, error, retry_for=0), pytest.raises(DiskError):
        train(tmp_path, 20)
    assert "incomplete" not in capsys.readouterr().err
    assert train(tmp_path, 20) == 20


def test_export_does_not_call_an_unreadable_checkpoint_torn(tmp_path, capsys):
    train(tmp_path, 10)
    with failing(tmp_path, lambda _, path: path.endswith(".distcp"), retry_for=0):
        assert resilient(["export", str(tmp_path), str(tmp_path / "weights.pt")]) == 1
    assert "cannot read" in capsys.readouterr().err


def hugging_face(folder):
    for step in (1, 2):
        (path := folder / f"checkpoint-{step}").mkdir()
        (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        for name in ("pytorch_model.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
            torch.save({}, path / name)
    return TrainerCheckpoints(str(folder), 1)


def lightning(folder):
    for step in (1, 2):
        torch.save({"global_step": step, "optimizer_states": []}, folder / f"{step}.ckpt")
    filesystem = DistributedCheckpoints(str(folder)).filesystem
    return LightningCheckpoints([str(folder)], str(folder), ".ckpt", lambda _: filesystem, "")


def distributed(folder):
    for step in (1, 2):
        dcp.save({"step": step}, checkpoint_id=folder / f"step-{step}")
    return DistributedCheckpoints(str(folder))


@pytest.mark.parametrize("save", [hugging_face, lightning, distributed])
def test_no_error_costs_a_frameworks_own_checkpoint(tmp_path, save):
    checkpoints = save(tmp_path)

    def newest():
        alone = StoreCollectives(None, "", 0, 1)
        return agree_on_newest(checkpoints, None, alone, None, DiskAccess())[0].step

    assert set(each_access_failing(tmp_path, newest)) == {2}
    assert set(map(type, each_access_failing(tmp_path, newest, for_good=True))) == {DiskError}


def test_with_the_state_in_memory_a_stalled_disk_is_waited_for_once(monkeypatch, capsys):
    monkeypatch.setattr(disk_access, "OPTIONAL_WAIT", 0.1)
    disk, is_back, began = DiskAccess(is_optional=True), threading.Event(), time.monotonic()
    assert [disk.attempt(is_back.wait, "ckpt") for _ in range(100)] == [None] * 100
    assert time.monotonic() - began < 5
    is_back.set()
    assert capsys.readouterr().err.count("cannot use ckpt: the file system does not answer") == 1


def test_a_live_jobs_claim_is_not_overlooked_for_an_error(tmp_path):
    first = Claim(str(tmp_path / "_resilient_claim_"), "first", "agent0")
    assert first.acquire() == ""
    outcomes = set(map(type, each_access_failing(tmp_path, lambda: train(tmp_path, 1))))
    first.release()
    assert outcomes == {MismatchError}


def test_a_round_may_publish_after_any_earlier_round_of_its_run_and_after_no_other(tmp_path):
    folder, ninth = Folder(tmp_path), writer_name("session", "run", 9)
    for restarts in (0, 8):
        folder.take_over(writer_name("other", "run", restarts))
        folder.check_writer([ninth])
    for writer in (writer_name("other", "run", 10), writer_name("other", "next", 0), "other"):
        folder.take_over(writer)
        with pytest.raises(SaveError, match="has taken over"):
            folder.check_writer([ninth])
    with failing(tmp_path, lambda *_: True, retry_for=0), pytest.raises(OSError, match="Stale"):
        folder.check_writer([ninth])


@pytest.mark.parametrize(
    ("found", "is_claimed", "takes_over"),
    [("a old 7", False, True), ("a run 4", False, False), ("a next 0", True, False)],
    ids=["an earlier run", "a later round", "a live job"],
)
def test_a_round_takes_the_folder_over_once_the_disk_is_back(
    tmp_path, monkeypatch, found, is_claimed, takes_over
):
    monkeypatch.setattr(ownership, "CATCH_UP_EVERY", 0.001)
    folder, rival = Folder(tmp_path), Claim(str(tmp_path / "_resilient_claim_"), "next", "agent0")
    folder.take_over(found)
    if is_claimed:
        rival.acquire()
    owner = ownership.Ownership(tmp_path)
    with failing(tmp_path, lambda *_: True) as seen:
        caught_up = owner.catch_up(folder, "b run 3")
        until(lambda: seen.failures > 5)
    caught_up.result(30)
    owner.release(), rival.release()
    assert folder.writer() == ("b run 3" if takes_over else found)


def test_any_changed_character_of_an_index_is_damage_or_changes_nothing(tmp_path):
    train(tmp_path, 10)
    folder = tmp_path / "step-000000010"
    whole, index = files.index_file(folder, 0).read_bytes(), Checkpoint(folder).part(0).index
    for place in range(len(whole)):
        changed = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        files.index_file(folder, 0).write_bytes(changed)
        try:
            assert index.items() <= Checkpoint(folder).part(0).index.items()
        except DamageError:
            continue


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_checkpoint_with_a_damaged_index_is_passed_over(tmp_path, has_checksum):
    train(tmp_path, 20)
    file = files.index_file(tmp_path / "step-000000020", 0)
    text = file.read_text() if has_checksum else json.dumps(files.read_index(file.parent.parent, 0))
    file.write_text(text.replace("seen.sum", "seen.sun", 1))
    assert train(tmp_path, 20) == 10


def test_a_damaged_step_in_about_json_is_reported_as_damage(tmp_path, capsys):
    train(tmp_path, 30)
    (tmp_path / "step-000000030" / "about.json").write_text('{"step": 10, "run": ""}')
    assert train(tmp_path, 20) == 20
    assert "10 steps are lost" in capsys.readouterr().err


def test_a_checkpoint_that_is_cut_short_does_not_count_towards_keep(tmp_path):
    def damage(step):
        if step == 35:
            os.truncate(tmp_path / "step-000000020" / "__0_0.distcp", 10)

    train(tmp_path, 40, each=damage)
    assert steps_in(tmp_path) == [40, 30, 20, 10]
    train(tmp_path, 50)
    assert steps_in(tmp_path) == [50, 40, 30]


def test_nor_does_one_that_a_restore_has_found_damaged(tmp_path):
    train(tmp_path, 15, keep=2)
    file = tmp_path / "step-000000015" / "__0_0.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    assert train(tmp_path, 20, keep=2) == 10
    assert steps_in(tmp_path) == [20, 15, 10]


def test_a_checkpoint_stays_if_its_replacement_cannot_be_named(tmp_path):
    train(tmp_path, 10)
    partial = shutil.copytree(tmp_path / "step-000000010", tmp_path / ".partial-new")
    with failing(partial, lambda *_: True, retry_for=0), pytest.raises(OSError, match="Stale"):
        Folder(tmp_path).publish(partial, 10, 3, writers=[Folder(tmp_path).writer()])
    assert train(tmp_path, 10) == 10


def test_a_save_that_ends_after_a_takeover_removes_no_checkpoint(tmp_path, monkeypatch):
    train(tmp_path, 20)
    folder, before = Folder(tmp_path), steps_in(tmp_path)
    partial = (tmp_path / "step-000000020").rename(tmp_path / ".partial-new")
    monkeypatch.setattr(folder, "_mark_if_permanent", lambda *_: folder.take_over("next round"))
    folder.publish(partial, 20, 1, writers=[folder.writer()])
    assert steps_in(tmp_path) == before and len(before) > 1


@pytest.mark.parametrize(
    ("name", "delay"),
    [("step-{}", 0), ("step-{:09d}", 0), ("step-{:09d}", 5)],
    ids=["short name", "our name", "inside ours"],
)
def test_the_scripts_own_step_folders_do_not_count_and_are_never_deleted(tmp_path, name, delay):
    exports = []

    def export(step):
        if step > delay and step % 10 == delay:
            folder = tmp_path / name.format(step - delay)
            until(lambda: not delay or folder.exists())
            folder.mkdir(exist_ok=True)
            exports.append(folder / "weights.pt")
            exports[-1].touch()

    train(tmp_path, 40, keep=2, each=export)
    assert len(exports) >= 3 and all(file.exists() for file in exports)
    assert steps_in(tmp_path) == [40, 30]
    assert train(tmp_path, 40) == 40


def test_the_digests_of_very_many_tensors_pass_through_the_store():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    first, second = (StoreCollectives(("127.0.0.1", server.port), "", rank, 2) for rank in (0, 1))
    digests, keys = [f"{number:050}" for number in range(200_000)], server.num_keys()
    first.put_long("digests", digests)
    assert second.get_long("digests") == digests
    first.delete_long("digests")
    assert server.num_keys() == keys
