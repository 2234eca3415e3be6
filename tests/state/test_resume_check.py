"""Every restart compares the step that it repeats, in real jobs."""

from pathlib import Path

import pytest

from tests.support.cluster import until
from tests.support.gpus import GLOO, GPU, STANDIN, exhaustive, long, on
from tests.support.observed import history

FORGETFUL = Path(__file__).parents[1] / "support" / "forgetful.py"


def start(training, *flags, seats=1, spares=0, **policy):
    """The first kill comes once every agent can start warm."""
    cluster = training.cluster
    training.prepare(*flags, script=FORGETFUL, seats=seats, **policy)
    agents = cluster.start_in_order(*(f"node{n}" for n in range(seats + spares)))
    training.until_warm()
    cluster.write("ready", "")
    return agents[0]


def inexact_events(cluster):
    return [e["message"] for e in history(cluster)["events"] if e["type"] == "resumed_inexactly"]


@on(exhaustive(GLOO), STANDIN, GPU)
def test_an_exact_resume_is_in_the_history_also_when_a_spare_takes_the_seat(
    training, cluster, platform
):
    flags = ["--backend", platform, "--kills", 1, 2]
    start(training, *flags, seats=2, spares=1)
    cluster.until_noted("entered", 4)
    until(lambda: training.resumes() == [None, "exact"], "the comparison")
    assert [agent.wait() for agent in cluster.agents] == [0, 0, 0]
    assert training.resumes() == [None, "exact", "exact"]
    rounds, entered = history(cluster)["rounds"], cluster.journal("entered")
    assert [entry["restored_step"] for entry in rounds] == [None, entered[2].step, entered[4].step]
    assert [entry["restored_from"] for entry in rounds] == [None, "memory", "memory"]
    assert "node2" in {entry.node for entry in entered}
    assert "from memory (resume check: exact)" in cluster.resilient("history")[1]
    assert not (inexact_events(cluster) or cluster.status()["warnings"])


@pytest.mark.parametrize(
    ("flaw", "api", "said"),
    [
        ("prefetch", "state", "inputs of Sequential differ. Hand to restore(): "),
        pytest.param(
            *("schedule", "storage", "Add to the state that is saved: the scheduler"),
            marks=pytest.mark.long,
        ),
    ],
)
def test_an_inexact_resume_is_an_event_and_stays_in_the_reports(training, cluster, flaw, api, said):
    agent = start(training, "--flaw", flaw, "--api", api, workers=2)
    assert agent.wait() == 0
    [message] = inexact_events(cluster)
    assert message.startswith("round 2 has RESUMED INEXACTLY at step") and said in message
    assert training.resumes() == [None, "inexact"]
    assert cluster.status()["warnings"] == [message]
    assert f"WARNING: {message}" in agent.output.partition("the job succeeded")[2]


@pytest.mark.parametrize(
    "api", ["state", pytest.param("recoverable", marks=[pytest.mark.long, pytest.mark.exhaustive])]
)
def test_other_outputs_in_a_warm_round_are_cured_by_a_cold_one(training, cluster, api):
    flags = ["--api", api, "--other-code", "is_warm and rank == 0"]
    agent = start(training, *flags, workers=2)
    assert agent.wait() == 0
    assert training.resumes() == [None, "inexact", "exact"]
    _, _, *again = cluster.journal("entered")
    assert len({entry.step for entry in again}) == 1
    assert not any(entry.is_warm for entry in again[2:])
    assert not {entry.pid for entry in again[:2]} & {entry.pid for entry in again[2:]}
    assert "differ by" in inexact_events(cluster)[0]
    assert (cluster.status()["warnings"], cluster.status()["budget_used"]) == ([], 1)


@on(long(GLOO), GPU)
def test_changed_code_fails_a_job_that_has_resumed_exactly_before(training, cluster, platform):
    agent = start(training, "--backend", platform, "--other-code", "round > 2", "--kills", 1, 2)
    assert agent.wait() == 1
    assert training.resumes() == [None, "exact", "inexact", "inexact"]
    assert "an earlier resume was exact" in cluster.status()["reason"]
    assert not cluster.journal("ended")


@pytest.mark.long
@pytest.mark.exhaustive
def test_without_an_earlier_exact_resume_the_job_goes_on_and_says_so(training, cluster):
    assert start(training, "--other-code", "round > 1").wait() == 0
    assert training.resumes() == [None, "inexact", "inexact"]
    [warning] = cluster.status()["warnings"]
    assert "as if its weights or its code had changed" in warning


@pytest.mark.long
def test_after_an_operators_restart_the_resume_is_unchecked(training, cluster):
    training.prepare("--other-code", "round > 1", script=FORGETFUL, seats=1, warm_start=False)
    agent = cluster.start("a")
    cluster.until_noted("entered")
    until(lambda: cluster.status()["progress"]["step"])
    assert cluster.resilient("restart")[0] == 0
    assert agent.wait() == 0
    assert training.resumes() == [None, "unchecked"]
    assert history(cluster)["rounds"][1]["restored_step"] > 0
