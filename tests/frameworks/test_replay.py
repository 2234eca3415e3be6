"""`ResumableLoader` by itself, with a training step that draws from torch's generator."""

import io
import itertools
import os
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from elastic_agent.runtime.frameworks.portable import to_portable
from elastic_agent.runtime.frameworks.replay import draws, resumable
from elastic_agent.runtime.frameworks.replay.loader import bare_state
from tests.support.resumes import Numbers, Stream, as_a_new_process, loader_of


def train(batches, steps=None):
    return [(b.tolist(), torch.rand(()).item()) for b in itertools.islice(batches, steps)]


def resumed(make_loader, *, epochs_before=1, done=20):
    """Return whether the replay was found exact, and the rest of the epoch with and without it."""
    as_a_new_process()
    first = resumable(make_loader())
    for _ in range(epochs_before):
        train(first)
    train(batches := iter(first), done)
    torch.save(to_portable({"data": first.state_dict()}), file := io.BytesIO())
    generators, calm = draws.global_states(), train(batches)

    as_a_new_process(seed=1)
    second = resumable(make_loader())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["data"]
    second.load_state_dict(state, is_finished=False)
    is_exact = second.replay()
    draws.set_global_states(generators)
    return is_exact, train(second), calm


class Counted(Numbers):
    """Counts the samples that are loaded, in any process."""

    def __init__(self, size, noisy, counts):
        super().__init__(size, noisy)
        self._counts = counts

    def __getitem__(self, index):
        self._counts[index] += 1
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_of_a_dataset_that_augments_only_the_last_few_done_batches_are_loaded(options):
    counts = []

    def make_loader():
        counts.append(torch.zeros(60).share_memory_())
        return DataLoader(Counted(60, "torch", counts[-1]), shuffle=True, **options)

    is_exact, ours, calm = resumed(make_loader, done=40)
    assert is_exact and ours == calm
    assert counts[1].sum() == len(calm) + 6


@pytest.mark.parametrize("kind", ["buckets", "counting", "generator", "stream"])
def test_an_order_that_has_a_history_is_found_again(kind):
    is_exact, ours, calm = resumed(lambda: loader_of(kind, 60, noisy="torch", workers=None))
    assert is_exact and ours == calm and len(calm) == 10


@pytest.mark.parametrize(
    "make", [numpy.random.default_rng, numpy.random.RandomState, random.Random]
)
def test_a_generator_in_the_dataset_is_restored(make):
    def make_loader():
        dataset = Numbers(60, form=lambda x: x + dataset.generator.random())
        dataset.generator = make(3)
        return DataLoader(dataset, 2)

    is_exact, ours, calm = resumed(make_loader)
    assert is_exact and ours == calm


def test_a_python_generator_goes_on_across_passes():
    first = resumable(torch.tensor(n) for n in range(30))
    train(first, 10), train(first, 5)
    second = resumable(torch.tensor(n) for n in range(30))
    second.load_state_dict(first.state_dict(), is_finished=False)
    assert second.replay() and next(iter(second)) == 15


def test_batches_that_cannot_be_had_again_are_reported():
    def unseeded(x):
        return x + int.from_bytes(os.urandom(2), "little")

    is_exact, ours, calm = resumed(lambda: DataLoader(Numbers(60, form=unseeded)))
    assert not is_exact and len(ours) == len(calm)


class Walk(IterableDataset):
    def __iter__(self):
        return itertools.accumulate(torch.rand(1) for _ in range(60))


def test_a_stream_that_shares_its_generator_for_too_long_is_warned_of(monkeypatch, capsys):
    monkeypatch.setattr(draws, "MAX_ENTRIES", 5)
    assert not resumed(lambda: DataLoader(Walk()), epochs_before=0, done=40)[0]
    assert "a restart after batch 6 of an epoch cannot be exact" in capsys.readouterr().err
    is_exact, ours, calm = resumed(lambda: DataLoader(Stream(60, "python")), done=40)
    assert is_exact and ours == calm and not capsys.readouterr().err


@pytest.mark.parametrize("dataset", [Numbers(30), Stream(30)], ids=["by index", "stream"])
def test_a_count_alone_finds_the_place_in_a_fixed_order(dataset):
    loader = resumable(DataLoader(dataset))
    loader.load_state_dict(bare_state(20), is_finished=False)
    assert loader.replay() and [batch.item() for batch in loader] == list(range(20, 30))
