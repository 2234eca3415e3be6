"""When an agent begins a new run, and when it must not."""

import pytest

from rendezvous.core import store_loss
from rendezvous.core.admission import Begin, Join, Observed, Replay, Resume, admit
from rendezvous.records.agents import AgentRecord
from rendezvous.records.job import Job
from rendezvous.records.spec import JobSpec, Task

TASK, OTHER_TASK = Task(role="r", script="s"), Task(role="r", script="t")
TERMS = JobSpec(
    size=2, workers_per_seat=1, submission="1", command="c", source="s", configuration="f"
)
JOB = Job(run="r", epoch="r", spec=TERMS, phase="running", tasks=(TASK,))
ENDED = JOB.replace(phase="failed")


@pytest.mark.parametrize(
    ("observed", "changes", "outcome"),
    [
        (Observed(ENDED), {}, Begin),
        (Observed(ENDED, may_be_late=True), {}, Replay),
        (Observed(ENDED, may_be_late=True), {"source": "edited"}, Replay),
        (Observed(ENDED, may_be_late=True), {"command": "other"}, Begin),
        (Observed(ENDED, may_be_late=True), {"submission": "other"}, Begin),
        (Observed(JOB, has_members=True), {"source": "edited"}, Join),
        (Observed(JOB), {"source": "edited", "command": "other"}, Begin),
        (Observed(JOB), {"configuration": "its own", "command": "its own"}, Resume),
        (
            Observed(JOB.replace(layout={"tasks": (OTHER_TASK, TASK)})),
            {"source": "t", "command": "t"},
            Resume,
        ),
        (Observed(JOB.replace(spec=TERMS.launch_line)), {}, Resume),
    ],
)
def test_only_a_late_agent_gets_a_verdict_and_only_an_unedited_one_resumes(
    observed, changes, outcome
):
    newcomer = AgentRecord(agent="n", node="n", address="n", task=TASK)
    assert type(admit(observed, TERMS.replace(**changes), newcomer)) is outcome


def test_a_pod_that_is_made_again_after_an_edit_goes_on_with_its_run():
    pod = AgentRecord(agent="n", node="n", address="n", task=TASK, handle="pod/uid")
    assert type(admit(Observed(JOB), TERMS.replace(source="edited"), pod)) is Resume


def test_after_an_outage_a_live_run_is_put_back_though_script_and_version_changed_meanwhile():
    newcomers = Job(
        run="n", epoch="r", generation=1, spec=TERMS.replace(source="edited", version="9.0")
    )
    assert store_loss.compare(JOB.replace(round=3), newcomers) == "lost"


def test_a_live_run_of_another_version_is_not_joined_and_one_that_was_left_is_resumed():
    newcomer, ours = (
        AgentRecord(agent="n", node="n", address="n", task=TASK),
        TERMS.replace(version="9.0"),
    )
    refusal = admit(Observed(JOB, has_members=True, arbiter="a"), ours, newcomer)
    assert refusal.problem == "it runs torchrun-resilient 0.1.0, and this agent has 9.0"
    resumed = admit(Observed(JOB), ours, newcomer)
    assert type(resumed) is Resume and resumed.job.spec.version == "9.0"
    assert type(admit(Observed(ENDED, may_be_late=True), ours, newcomer)) is Replay


@pytest.mark.parametrize(("budget", "outcome"), [("5", Replay), ("9", Begin)])
def test_after_an_upgrade_only_a_changed_policy_runs_a_failed_job_again(budget, outcome):
    stored = {"max_restarts": "5", "backoff": "0s", "backoff: auto": "true"}
    ended = ENDED.replace(spec=TERMS.replace(policy=stored))
    ours = TERMS.replace(version="9.0", policy={"max_restarts": budget, "backoff": "auto"})
    newcomer = AgentRecord(agent="n", node="n", address="n", task=TASK)
    assert type(admit(Observed(ended, may_be_late=True), ours, newcomer)) is outcome
