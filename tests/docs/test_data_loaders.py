"""With each recipe, a job that is killed twice sees the same batches as an undisturbed one."""

import pytest

from tests.support.cluster import ROOT
from tests.support.observed import restores
from tests.support.reader import Reader

pytestmark = pytest.mark.docs

SCRIPT = ROOT / "tests" / "support" / "loader_recipe.py"
RECIPES = ("Compute the position from the step", "Use a stateful loader", "Give a stream a state")
STEPS, STEPS_PER_EPOCH, SAMPLES = 11, 3, 24


@pytest.mark.parametrize("heading", RECIPES)
def test_a_killed_job_sees_the_same_batches(training, cluster, heading):
    with Reader(cluster, "how-to/data-loaders.md") as reader:
        recipes = {each: reader.take(each) for each in RECIPES}
    cluster.write("recipe.py", recipes[heading])
    for rank in range(2):
        cluster.write(f"shard-{rank}.txt", "".join(f"{n}\n" for n in range(rank, SAMPLES, 2)))
    fatal_steps = [STEPS_PER_EPOCH + 1, 2 * STEPS_PER_EPOCH]  # within an epoch, and at its start
    training.prepare(
        SAMPLES, STEPS, *fatal_steps, script=SCRIPT, seats=1, workers=2, warm_start=False
    )

    assert cluster.start("node0").wait() == 0

    def batches(run):
        return {(e.rank, e.step, tuple(e.samples), e.draw) for e in cluster.journal(run)}

    assert restores(cluster)[1:] == [(step, "memory") for step in fatal_steps]
    assert "inexact" not in training.resumes()
    assert batches("killed") == batches("undisturbed")
    assert len(batches("killed")) == 2 * STEPS

    epochs = [[] for _ in range(STEPS // STEPS_PER_EPOCH + 1)]
    for _, step, samples, _ in sorted(batches("killed")):
        epochs[step // STEPS_PER_EPOCH] += samples
    assert all(sorted(epoch) == list(range(SAMPLES)) for epoch in epochs[:-1])
    is_shuffled = "shuffle=True" in recipes[heading]
    assert (epochs[0] != epochs[1]) == is_shuffled
