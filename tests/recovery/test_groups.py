"""`runtime.recovery.groups` rests on torch's private names. These fail if torch changes them."""

import contextlib
import gc
import threading
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Imported later, by DDP, it would keep the first group in default arguments.
import torch.distributed as dist

from elastic_agent.runtime.recovery.groups import Groups
from tests.support.cluster import until

THREADS = Path("/proc/self/task")
earlier_threads = set()


@pytest.fixture(autouse=True)
def without_earlier_threads():
    """An earlier test that used DTensors can leave its process group's threads running."""
    earlier_threads.clear()
    earlier_threads.update(THREADS.iterdir())


def gloo_workers():
    names = []
    for thread in set(THREADS.iterdir()) - earlier_threads:
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((thread / "comm").read_text())
    return names.count("pt_gloo_runloop\n")


def join():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    until(lambda: gloo_workers() == 2)


def test_ddp_is_not_left_to_end_gloos_threads_which_it_would_do_with_the_gil_held():
    groups = Groups()
    with groups.tracked():
        join()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        dist.destroy_process_group()
        del model
        gc.collect()
        assert gloo_workers() == 2
        groups.forget()
        until(lambda: gloo_workers() == 0)


def test_groups_that_the_script_has_destroyed_do_not_pile_up():
    groups = Groups()
    with groups.tracked():
        join()
        for _ in range(5):
            dist.destroy_process_group(dist.new_group([0]))
        until(lambda: gloo_workers() == 4)
        groups.forget()


def test_a_gloo_thread_that_is_stuck_holds_up_no_recovery():
    groups, entered, freed = Groups(), threading.Event(), threading.Event()

    def stay(_):
        if threading.current_thread() is not threading.main_thread():
            entered.set()
            freed.wait()

    with groups.tracked():
        join()
        while not entered.is_set():  # The callback is gloo's to run if the work is not yet done.
            future = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(stay)
            until(lambda: entered.is_set() or future.done())  # noqa: B023
        groups.forget()
        assert gloo_workers() > 0
        freed.set()
        until(lambda: gloo_workers() == 0)
