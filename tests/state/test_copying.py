"""A snapshot that is copied beside the next step has the values of its commit, or is discarded."""

import contextlib
import ctypes
import io
import mmap
import os
import sys
from operator import setitem
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from elastic_agent.runtime.snapshots import numa
from elastic_agent.runtime.state.copying import page_watch
from elastic_agent.runtime.state.copying.batches import MOST_PIECES, Piece, batches_of
from tests.support import overlapped
from tests.support.cluster import ROOT
from tests.support.gpus import GPU, STANDIN, on
from tests.support.seeded import seeded


@pytest.fixture(params=["pages are watched", "checksums"])
def training(request, monkeypatch):
    if request.param == "checksums":
        monkeypatch.setattr(page_watch, "_userfaultfd", lambda pid: None)
    with contextlib.closing(overlapped.Training()) as training:
        overlapped.only_the_optimizer_waits(training)
        yield training


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_the_next_forward_and_backward_passes_leave_it_intact(options):
    with contextlib.closing(overlapped.Training(**options)) as training:
        overlapped.only_the_optimizer_waits(training)


def test_the_plan_is_reused(training):
    plan = training.plan
    overlapped.only_the_optimizer_waits(training)
    assert training.plan is plan


@pytest.mark.parametrize("name", overlapped.WRITES)
def test_a_write_through_data_is_noticed(training, name):
    overlapped.a_write_is_noticed(training, overlapped.WRITES[name])


def test_a_write_to_a_frozen_weight_or_the_optimizers_state_is_noticed(training):
    overlapped.a_write_is_noticed(training, lambda _: training.frozen.data.mul_(2))
    state = training.optimizer.state[training.weight]
    overlapped.a_write_is_noticed(training, lambda _: state["exp_avg"].zero_())


def test_a_write_through_a_kept_pointer_is_noticed_on_every_page(training):
    size = training.weight.nbytes
    memory = (ctypes.c_ubyte * size).from_address(training.weight.data_ptr())
    for at in (*range(0, size, 4096), size - 4):
        overlapped.a_write_is_noticed(
            training, lambda _, at=at: setitem(memory, at, memory[at] ^ 1)
        )


def test_a_write_by_the_kernel_succeeds_and_is_noticed(training):
    view = training.weight.detach().numpy()
    with open("/dev/zero", "rb", buffering=0) as zeros:
        overlapped.a_write_is_noticed(training, lambda _: zeros.readinto(view[100]))
    assert not view[100].any()


def test_a_forked_childs_optimizer_leaves_the_buffer_alone(training):
    training.step()
    training.commit()
    readable, writable = os.pipe()
    if not (pid := os.fork()):
        training.weight.detach().numpy()[:] = 3
        os.read(readable, 1)
        torch.optim.SGD([torch.zeros(1)]).step()
        os._exit(0)
    assert training.is_intact()
    os.write(writable, b"!")
    assert os.waitpid(pid, 0)[1] == 0 and training.is_intact()


@pytest.mark.parametrize("owner", ["torch", "the script"])
def test_a_write_by_another_process_to_shared_memory_is_noticed(training, owner):
    if owner == "torch":
        training.weight.share_memory_()
    else:
        shared = torch.frombuffer(mmap.mmap(-1, training.weight.nbytes), dtype=torch.float32)
        training.weight.data = shared.view_as(training.weight)
    view = training.weight.detach().numpy()

    def write_in_a_child(_):
        if not (pid := os.fork()):
            view[100] = 3
            os._exit(0)
        os.waitpid(pid, 0)

    overlapped.a_write_is_noticed(training, write_in_a_child)


def test_weights_that_are_swapped_out_and_back_during_the_copy_are_noticed(training):
    training.step()
    training.commit()
    training.weight.data.neg_()
    training.plan.before_step()  # This makes the copy.
    training.weight.data.neg_()
    assert not training.is_intact()


def test_a_weight_may_be_offloaded_during_the_copy(training):
    def offload(weight):
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(weight.nbytes)
        weight.data.fill_(0.5)

    training.step()
    training.commit()
    offload(training.weight)
    training.is_intact()  # It checks the snapshot, unless that is discarded.
    overlapped.only_the_optimizer_waits(training)


def test_reading_the_weights_and_writing_beside_them_leave_it_intact(training):
    flat = torch.zeros(2 * training.weight.numel() + 1)
    training.weight.data = flat[1 : 1 + training.weight.numel()].view_as(training.weight)
    training.step()
    training.commit()
    torch.save(training.net.state_dict(), io.BytesIO())
    flat[0] = flat[1 + training.weight.numel()] = 1
    assert training.is_intact()


def test_a_snapshot_in_inference_mode_does_not_break_later_ones(training):
    training.weight.data = training.weight.data + 1  # so that there is a new plan
    training.step()
    with torch.inference_mode():
        training.commit()
    assert training.is_intact()
    overlapped.only_the_optimizer_waits(training)


def test_a_replaced_tensor_is_followed_and_not_kept(training):
    overlapped.a_replaced_tensor_is_followed_and_not_kept(training)


@pytest.mark.parametrize(
    "reason", ["it is needed", "no hook has run", "the step was captured", "one was lost"]
)
def test_a_blocking_copy_allows_any_write(training, reason):
    if reason == "no hook has run":
        training.copier.note_commit()
    elif reason == "the step was captured":
        is_capturing = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
        with mock.patch.multiple(torch.cuda, **is_capturing):
            training.optimizer.step()
    elif reason == "one was lost":
        training.copier.stop_overlapping()
    training.commit(may_be_lost=reason != "it is needed")
    training.weight.data.zero_()
    assert training.is_intact()


@pytest.mark.skipif(page_watch._userfaultfd(os.getpid()) is None, reason="the kernel cannot watch")
@pytest.mark.parametrize("is_huge", [False, True])
def test_a_watch_sees_one_written_byte_and_memory_that_is_replaced(is_huge):
    memory = mmap.mmap(-1, size := 16 << 20, mmap.MAP_PRIVATE)
    memory[: size // 2] = bytes(size // 2)  # The other pages do not exist yet.
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    watch = page_watch.PageWatch([range(start, start + size)])
    for disturb in (
        lambda: setitem(memory, size // 4, 1),
        lambda: setitem(memory, size - 1, 1),
        lambda: memory.madvise(mmap.MADV_DONTNEED, size // 4, 4096),
        memory.close,
    ):
        if is_huge:
            watch.use_huge_pages()
        assert watch.begin() and memory[-5] == 0 and watch.are_untouched()
        disturb()
        assert not watch.are_untouched()
        watch.end()


@on(STANDIN, GPU)
def test_the_same_holds_on_a_gpu(cluster, platform):
    if "STANDIN_DIR" in cluster.env:
        cluster.write(os.path.join(cluster.env["STANDIN_DIR"], "sleeps-0"), "")
    path = os.pathsep.join([str(ROOT), cluster.env.get("PYTHONPATH", "")])
    script = cluster.execute(sys.executable, "-m", overlapped.__name__, env={"PYTHONPATH": path})
    assert script.wait() == 0


@seeded
@given(
    sizes=st.lists(st.integers(1, 300), min_size=1, max_size=9),
    repeats=st.sampled_from([1, 300]),
    most_bytes=st.sampled_from([256, 1000, 1 << 30]),
)
def test_batches_put_every_byte_in_its_place(sizes, repeats, most_bytes):
    tensors, wanted = [], []  # the address from which each byte of the buffer comes
    for number, size in enumerate(sizes * repeats, 1):
        wanted += [None] * (-len(wanted) % 64)
        tensors.append((len(wanted), Piece(1000 * number, size)))
        wanted += range(1000 * number, 1000 * number + size)
    found = []
    for offset, size, pieces in batches_of(tensors, 0, most_bytes):
        assert offset == len(found) and size <= most_bytes and len(pieces) <= MOST_PIECES
        found += (at if at >= 64 else None for a, n in pieces for at in range(a, a + n))
        assert len(found) == offset + size
    assert found == wanted


def test_buffers_go_to_the_numa_node_of_the_gpu_or_else_of_the_worker(tmp_path):
    own = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    files = {
        "bus/pci/devices/0000:a1:00.0/local_cpulist": "5000-5002,5009",
        "devices/system/node/node0/cpulist": f"{own},4000",
        "devices/system/node/node1/cpulist": "5000-5002,5009",
        "devices/system/node/node2/cpulist": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert numa.nearest_cpus("0000:a1:00.0", tmp_path) == [5000, 5001, 5002, 5009]
    for address in (None, "0000:ff:00.0"):
        assert numa.nearest_cpus(address, tmp_path) == [*sorted(os.sched_getaffinity(0)), 4000]
