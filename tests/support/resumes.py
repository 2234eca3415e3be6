"""Kills and resumes a prepared trainer within one process, with no launcher."""

import contextlib
import gc
import math
import os
import random
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from elastic_agent.boot._resilient_trackers import RUN_VARIABLE
from elastic_agent.runtime.frameworks import resumption
from elastic_agent.runtime.frameworks.patching import do_nothing
from elastic_agent.runtime.state import data_loaders
from elastic_agent.runtime.state.hyperparameters import Hyperparameters
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.sources import Found, Restored
from elastic_agent.runtime.store_collectives import StoreCollectives
from tests.support.snapshots import copied


class Killed(BaseException):
    """No handler of a framework may save anything for it, as none would for SIGKILL."""


class Memory:
    """Stands in for the agents, and takes a real snapshot at every commit."""

    latest_step = math.inf
    roll_back = watch = end_step = before_own_save = note_loaded = close = do_nothing

    def __init__(self):
        self.step, self.tensors = 0, {}

    def __call__(self, settings, **_):
        self.hyperparameters = Hyperparameters(settings.hyperparameters, is_update=False)
        self.collectives = StoreCollectives.for_default_group()
        server = SimpleNamespace(report=do_nothing)
        self.attachment = SimpleNamespace(is_the_agents=True, snapshot_server=server)
        return self

    def find(self, _, framework_checkpoint, unreadable, asked):
        data_loaders.resume_without_drawing(())
        if framework_checkpoint and not (
            self.tensors and (framework_checkpoint.lacks or framework_checkpoint.step <= self.step)
        ):
            return Found(
                Restored(framework_checkpoint.step), framework_checkpoint=framework_checkpoint
            )
        return Found(Restored(self.step, "version" if self.tensors else None), self.tensors)

    def is_due(self, step):
        return True

    def take(self, step, objects):
        self.step, (self.tensors, _) = step, copied(Packer({}), objects)

    def is_finite(self):
        return True

    def report_inexact(self, difference):
        raise AssertionError(difference)


def as_a_new_process(seed=0):
    resumption._trainings.clear()
    for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
        set_seed(seed)


def stop_workers():
    """Left to the garbage collector, each worker of a killed training is waited for for 5 s."""
    for obj in gc.get_objects():
        if type(obj) is torch.utils.data.dataloader._MultiProcessingDataLoaderIter:
            obj._shutdown_workers()


def as_run(name):
    return mock.patch.dict(os.environ, {RUN_VARIABLE: name})


@contextlib.contextmanager
def one_run(memory):
    """Within this block each training is a round of one run, which has snapshots in `memory`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(as_run("run"))
        if memory:
            stack.enter_context(mock.patch.object(resumption, "DeferredState", memory))
        yield


class Events(list):
    """What a round has done. The round is killed when it notes the event `fatal`."""

    def __init__(self, fatal=None):
        self._fatal = fatal

    def note(self, *event):
        self.append(event)
        if event == self._fatal:
            raise Killed


def check_rounds(calm, rounds):
    """Each round must go on from where the last one had got, or before, and do what `calm` did.

    A resumed round may first repeat the hooks that start the training and the epoch.
    """
    reached = 0
    for events in rounds:
        if events != calm[: len(events)]:
            assert events[0] == ("start",)
            is_in_an_epoch = len(events) > 1 and events[1][0] == "epoch start"
            events = events[1 + is_in_an_epoch :]
            reached += is_in_an_epoch and reached < len(calm) and calm[reached][0] == "epoch start"
        if events:
            starts = [n for n in range(reached + 1) if calm[n : n + 1] == events[:1]]
            assert starts, f"{events[0]} does not follow {calm[:reached][-3:]}"
            assert events == calm[starts[-1] : starts[-1] + len(events)]
            reached = starts[-1] + len(events)
    assert reached == len(calm)


def noise(kind):
    draws = {"torch": lambda: torch.rand(()).item(), "numpy": numpy.random.rand, None: float}
    return (draws | {"python": random.random})[kind]() / 2


class Numbers(Dataset):
    """`noisy` names the global generator with which it augments its samples."""

    def __init__(self, size, noisy=None, form=lambda x: x):
        self.size, self.noisy, self.form = size, noisy, form

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.form(torch.tensor([range(self.size)[index] + noise(self.noisy)]))


class Stream(IterableDataset):
    """Shuffles through a buffer, with the global generator `noisy`."""

    def __init__(self, size, noisy=None, form=lambda x: x):
        self.size, self.noisy, self.form = size, noisy, form

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        waiting = list(range(self.size))[worker.id :: worker.num_workers] if worker else None
        waiting = list(range(self.size)) if waiting is None else waiting
        while waiting:
            index = waiting.pop(int(noise(self.noisy) * 2 * min(4, len(waiting))))
            yield self.form(torch.tensor([float(index)]))


class SizedStream(Stream):
    def __len__(self):
        return self.size


class CountingSampler(Sampler):
    """Counts its own epochs."""

    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(self.size), self.size))


class BucketSampler(CountingSampler):
    """Shuffles each bucket only when it gets there, with the generator that dropout uses too."""

    def __iter__(self):
        for bucket in torch.arange(self.size).split(7):
            yield from bucket[torch.randperm(len(bucket))].tolist()


class HandMadeLoader:
    """Has a state, which still shows the last pass's end until the next one's first batch."""

    def __init__(self, size, form):
        self.batches = [form(torch.tensor([[n], [n + 0.5]])) for n in range(size // 2 + 1)]
        self.resume_at = self.done = 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.done, self.resume_at = self.resume_at, 0
        for batch in self.batches[self.done :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.resume_at = state["done"]


LOADERS = ["shuffled", "generator", "counting", "buckets", "stream", "sized stream", "stateful"]
WORKERS = [*[None] * 6, "fresh", "persistent"]  # Workers take most of the tests' time.


def loader_of(kind, size, *, noisy, workers, form=lambda x: x):
    """`workers` is None, "fresh" or "persistent"."""
    options = {"batch_size": 2}
    if workers:
        options |= {"num_workers": 2, "persistent_workers": workers == "persistent"}
    if kind == "hand-made":
        return HandMadeLoader(size, form)
    if kind.startswith("stateful"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        if kind == "stateful stream":
            return StatefulDataLoader(Stream(size, None, form), 2)
        return StatefulDataLoader(Numbers(size, noisy, form), 2, shuffle=True)
    if kind in ("stream", "sized stream"):
        dataset = (Stream if kind == "stream" else SizedStream)(size, noisy, form)
        return DataLoader(dataset, **options)
    options |= {
        "shuffled": {"shuffle": True},
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
        "counting": {"sampler": CountingSampler(size)},
        "buckets": {"sampler": BucketSampler(size)},
    }[kind]
    return DataLoader(Numbers(size, noisy, form), **options)
