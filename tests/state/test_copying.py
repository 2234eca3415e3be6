"""A snapshot that is copied beside the next step has the values of its commit, or is discarded."""

import contextlib
import ctypes
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_agent.runtime.snapshots import numa
from elastic_agent.runtime.state.copying import on_host
from elastic_agent.runtime.state.copying.batches import MOST_PIECES, Piece, batches_of
from tests.support import overlapped
from tests.support.cluster import ROOT
from tests.support.gpus import GPU, STANDIN, on
from tests.support.seeded import seeded


@pytest.fixture
def new():
    with contextlib.closing(overlapped.Training()) as training:
        yield training


@pytest.fixture
def trusted(new):
    """A script whose snapshots no longer take checksums."""
    overlapped.only_the_optimizer_waits(new)
    return new


@pytest.fixture(params=["new", "trusted"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_the_next_forward_and_backward_passes_leave_it_intact(options):
    with contextlib.closing(overlapped.Training(**options)) as training:
        address = training.weight.data_ptr()
        overlapped.only_the_optimizer_waits(training)
        assert training.weight.data_ptr() == address


def test_a_well_behaved_script_pays_for_no_checksum_and_no_new_plan(trusted, monkeypatch):
    monkeypatch.setattr(on_host, "checksum_of", None)
    plan = trusted.plan
    overlapped.only_the_optimizer_waits(trusted)
    assert trusted.plan is plan


@pytest.mark.parametrize("name", overlapped.WRITES)
def test_a_write_through_data_is_noticed(either, name):
    overlapped.a_write_is_noticed(either, overlapped.WRITES[name])


def test_a_write_to_a_frozen_weight_or_the_optimizers_state_is_noticed(either):
    overlapped.a_write_is_noticed(either, lambda _: either.frozen.data.mul_(2))
    overlapped.a_write_is_noticed(either, lambda w: either.optimizer.state[w]["exp_avg"].zero_())


def test_a_write_through_an_older_numpy_view_is_noticed(either):
    view = either.weight.detach().numpy()
    overlapped.a_write_is_noticed(either, lambda _: view.put(5000, 3.0))


def test_a_script_that_writes_through_a_kept_pointer_is_noticed_at_once(new):
    value = ctypes.c_float.from_address(new.weight.data_ptr() + 400)
    overlapped.a_write_is_noticed(new, lambda _: setattr(value, "value", 3.0))


def test_weights_that_are_swapped_out_and_back_during_the_copy_are_noticed(either):
    either.step()
    either.commit()
    either.weight.data.neg_()
    either.plan.before_step()  # This makes the copy.
    either.weight.data.neg_()
    assert not either.is_intact()


def test_memory_that_is_freed_during_the_copy_costs_only_the_snapshot(trusted):
    overlapped.a_write_is_noticed(trusted, lambda weight: weight.untyped_storage().resize_(0))


def test_a_script_that_only_asks_for_pointers_keeps_its_snapshots(new):
    for _ in range(5):
        new.step()
        new.commit()
        new.weight.data_ptr()
        assert new.is_intact()


def test_a_replaced_tensor_is_followed_and_not_kept(either):
    overlapped.a_replaced_tensor_is_followed_and_not_kept(either)


@pytest.mark.parametrize("reason", ["it is needed", "no hook has run", "one was lost"])
def test_a_blocking_copy_allows_any_write(trusted, reason):
    if reason == "no hook has run":
        trusted.copier.note_commit()
    elif reason == "one was lost":
        trusted.copier.stop_overlapping()
    trusted.commit(may_be_lost=reason != "it is needed")
    trusted.weight.data.zero_()
    assert trusted.is_intact()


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
