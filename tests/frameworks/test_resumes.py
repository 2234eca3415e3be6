"""A killed training sees the batches, calls the hooks and ends with the weights of a calm one.

The calm training is not prepared. For more draws, set RESUME_SEEDS to their number.
"""

import importlib
import os
import random

import pytest

from tests.support.resumes import Events, Memory, check_rounds, one_run

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

SEEDS = range(int(os.environ.get("RESUME_SEEDS", 12)))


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
