"""A killed training sees the batches, calls the hooks and ends with the weights of a calm one.

The calm training is not prepared. For more draws, set RESUME_SEEDS to their number.
"""

import contextlib
import importlib
import os
import random

import pytest

from tests.support.resumes import Events, Memory, check_rounds, one_run

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

SEEDS = [
    pytest.param(seed, marks=pytest.mark.exhaustive if seed >= 5 else ())
    for seed in range(int(os.environ.get("RESUME_SEEDS", 10)))
]


@pytest.fixture(params=["lightning", "hugging_face"])
def draws(request):
    return importlib.import_module(f"tests.support.{request.param}_draws")


def resumes_exactly(draws, setup, folder, choose_faults):
    """Return what the last round has done."""
    print(setup)
    calm = Events()
    result = draws.train(setup, folder / "calm", calm, is_prepared=False)
    rounds = [Events(fatal) for fatal in (*choose_faults(calm), None)]
    *_, ours = [draws.train(setup, folder / "out", events) for events in rounds]
    check_rounds(calm, rounds)
    assert ours == result
    return rounds[-1]


def two_faults(seed):
    return lambda calm: sorted(random.Random(seed).sample(calm[1:], 2), key=calm.index)


@pytest.mark.parametrize("seed", SEEDS)
def test_from_snapshots(draws, tmp_path, seed):
    setup = draws.Setup.drawn(seed, ["never", *draws.SAVING])
    with one_run(Memory()):
        resumes_exactly(draws, setup, tmp_path, two_faults(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_from_its_own_checkpoints_with_no_launcher(draws, tmp_path, seed):
    setup = draws.Setup.drawn(1_000_000 + seed, list(draws.SAVING)[1:])
    resumes_exactly(draws, setup, tmp_path, two_faults(seed))


def batch(number):
    return lambda calm: [[event for event in calm if event[0] == "batch"][number]]


def batches_in(events):
    return [event for event in events if event[0] == "batch"]


CASES = {
    "a shuffled loader": {"loaders": ["shuffled"]},
    "a stream with a length": {"loaders": ["sized stream"], "noisy": "torch"},
    "a stream and a cycled loader": {"loaders": ["stream", "generator"]},
    "a stream with a state": {"loaders": ["stateful stream"]},
    "a plateau": {"scheduler": "plateau"},
    "a backbone that is thawed": {"callbacks": ["finetuning"]},
    "a hook at each epoch's start": {"callbacks": ["shrink"]},
    "augmentation in persistent workers": {"noisy": "numpy", "workers": "persistent"},
}


@pytest.mark.parametrize("draws", ["lightning"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_lightning_repeats_only_the_batch_that_was_under_way(draws, tmp_path, case):
    setup = draws.Setup(**CASES[case], options={"max_epochs": 4})
    with one_run(Memory()):
        last = resumes_exactly(draws, setup, tmp_path, lambda c: batch(24)(c) + batch(-2)(c))
    assert len(batches_in(last)) == 2


@pytest.mark.parametrize("draws", ["hugging_face"], indirect=True)
@pytest.mark.parametrize("loader", ["stream", "by length", "buckets"])
def test_hugging_face_repeats_only_the_batch_that_was_under_way(draws, tmp_path, loader):
    with one_run(Memory()):
        last = resumes_exactly(draws, draws.Setup(loader), tmp_path, batch(14))
    assert len(batches_in(last)) == 12


@pytest.mark.parametrize("saving", ["never", "each epoch"])
def test_a_training_that_has_stopped_early_stays_ended(draws, tmp_path, saving):
    setup = draws.Setup(callbacks=["early stop"], saving=saving)
    setup.options = {"max_steps": 100}
    if "hugging_face" in draws.__name__:
        setup.options["eval_strategy"] = "epoch"
    with one_run(Memory()) if saving == "never" else contextlib.nullcontext():
        result = draws.train(setup, tmp_path, first := Events())
        assert draws.train(setup, tmp_path, second := Events()) == result
    assert len(batches_in(first)) == 33 and not batches_in(second)


@pytest.mark.parametrize("saving", ["each epoch", "each step"])
def test_a_higher_limit_goes_on_in_the_epoch_that_the_first_has_cut_short(draws, tmp_path, saving):
    def train(folder, steps):
        setup = draws.Setup(saving=saving, options={"max_steps": steps})
        if "hugging_face" in draws.__name__:
            setup.options["lr_scheduler_type"] = "constant"
        draws.train(setup, tmp_path / folder, events := Events())
        return batches_in(events)

    assert train("out", 14) + train("out", 30) == train("calm", 30)


@pytest.mark.parametrize("draws", ["hugging_face"], indirect=True)
def test_a_stream_goes_on_in_its_second_pass_from_a_checkpoint_without_our_part(draws, tmp_path):
    setup = draws.Setup("stream", saving="third step")
    draws.train(setup, tmp_path / "calm", calm := Events(), is_prepared=False)
    draws.train(setup, tmp_path, Events(*batch(16)(calm)), is_prepared=False)
    draws.train(setup, tmp_path, last := Events())
    assert batches_in(last) == batches_in(calm)[15:]


@pytest.mark.parametrize("draws", ["lightning"], indirect=True)
def test_lightning_says_that_a_checkpoint_without_our_part_may_be_inexact(draws, tmp_path, capsys):
    setup = draws.Setup(["stream"], saving="third step")
    draws.train(setup, tmp_path / "calm", calm := Events(), is_prepared=False)
    draws.train(setup, tmp_path, Events(*batch(16)(calm)), is_prepared=False)
    draws.train(setup, tmp_path, last := Events())
    assert batches_in(last) == batches_in(calm)[15:]
    assert "lacks these ranks' random generators" in capsys.readouterr().err


@pytest.mark.parametrize("draws", ["lightning"], indirect=True)
@pytest.mark.parametrize("saving", ["never", "each epoch"])
@pytest.mark.parametrize("batches", [11, 7])
def test_a_loaders_state_from_the_end_of_a_pass_costs_no_batch(draws, tmp_path, saving, batches):
    setup = draws.Setup(["hand-made"], saving=saving)
    setup.options["limit_train_batches"] = batches
    with one_run(Memory()) if saving == "never" else contextlib.nullcontext():
        resumes_exactly(draws, setup, tmp_path, batch(batches))


@pytest.mark.parametrize("draws", ["hugging_face"], indirect=True)
def test_ignore_data_skip_does_not_apply_to_a_restart_unless_the_data_is_a_stream(
    draws, tmp_path, capsys
):
    options = {"max_steps": 17, "ignore_data_skip": True}
    with one_run(Memory()):
        resumes_exactly(draws, draws.Setup(options=options), tmp_path, batch(14))
    stream = draws.Setup("stream", saving="each step", options=options)
    with one_run(None):
        draws.train(stream, tmp_path / "calm stream", calm := Events())
        assert "a restart begins the data stream again" in capsys.readouterr().err
        draws.train(stream, tmp_path / "stream", Events(*batch(5)(calm)))
        draws.train(stream, tmp_path / "stream", last := Events())
    assert batches_in(last)[0][1] == batches_in(calm)[0][1]
    assert "the data stream has begun again" in capsys.readouterr().err
