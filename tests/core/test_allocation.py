"""What a scheduler's allocation means for a job: its end, its drains, and the next one."""

from dataclasses import replace

import pytest

from elastic_agent.client.history import history
from elastic_agent.client.views import View
from elastic_agent.policy.model import RestartPolicy
from elastic_agent.policy.rules import ConfiguredPolicy
from rendezvous.arbiter.roster import Roster
from rendezvous.core import allocation, store_loss
from rendezvous.core.admission import Begin, Observed, Obstacle, Requeue, admit
from rendezvous.core.decide import decide
from rendezvous.core.gang import Gang, Timers, Wait
from rendezvous.keys import Keys
from rendezvous.records.account import Account
from rendezvous.records.agents import AgentRecord, Report, RoundProgress
from rendezvous.records.faults import AllocationEnd
from rendezvous.records.job import Job, RestartCounters
from rendezvous.records.nodes import Exclusion
from rendezvous.records.spec import JobSpec
from rendezvous.records.state import StateProgress, TimedStep
from tests.core.test_decisions import JUDGE, TASK, stopped, without

FIRST = JobSpec(size=2, workers_per_seat=1, submission="7.0.0", queued_as="7.0")
SECOND = FIRST.replace(submission="7.0.1", requeues=1)
JOB = Job(
    run="r", spec=FIRST, round=3, tasks=(TASK,), reached=40, counters=RestartCounters(budget_used=2)
)
NEWCOMER = AgentRecord(agent="n", node="n", address="n", task=TASK)


def in_phase(gang, phase, **job):
    return replace(gang, job=gang.job.replace(phase=phase, **job))


@pytest.mark.parametrize(
    ("phase", "goes_on_as"),
    [
        ("stopped", ("waiting", 4)),
        ("failed", ("waiting", 4)),
        ("waiting", ("waiting", 3)),
        ("running", ("restarting", 3)),
        ("restarting", ("restarting", 3)),
    ],
)
def test_a_requeue_goes_on_with_the_run_and_a_new_budget(phase, goes_on_as):
    outcome = admit(Observed(JOB.replace(phase=phase)), SECOND, NEWCOMER)
    assert isinstance(outcome, Requeue)
    job = outcome.job
    assert (job.run, (job.phase, job.round), job.counters.budget_used) == ("r", goes_on_as, 0)


@pytest.mark.parametrize(
    ("observed", "changes", "outcome"),
    [
        (Observed(JOB.replace(phase="succeeded")), {}, Begin),
        (Observed(JOB), {"queued_as": "8.0"}, Begin),
        (Observed(JOB), {"size": 3}, Begin),
        (Observed(JOB.replace(spec=FIRST.replace(queued_as=""))), {}, Begin),
        (Observed(JOB, has_members=True), {}, Obstacle),
    ],
)
def test_what_is_not_taken_for_a_requeue(observed, changes, outcome):
    assert type(admit(observed, SECOND.replace(**changes), NEWCOMER)) is outcome


def test_a_round_that_a_requeue_has_cut_short_is_not_charged_and_its_snapshots_not_expected():
    job = allocation.requeued(JOB.replace(phase="running"), SECOND, 0).replace(resumed_at=None)
    gang = Gang(job, progress=RoundProgress(start=1, step=50))
    after = decide(gang, Timers(), JUDGE).job
    assert (after.phase, after.round, after.counters.budget_used, after.training.reached) == (
        "waiting",
        4,
        0,
        0,
    )
    assert after.outcome == "round 3 ended: the job was requeued. Restart, not counted"


def test_a_requeue_is_not_the_cause_if_its_agents_then_fail_to_come():
    gang = Gang(allocation.requeued(JOB.replace(phase="stopped"), SECOND, 0))
    for _ in range(2):  # The first decision accounts for the time in the queue.
        gang = replace(gang, job=decide(gang, Timers(phase=1e6), JUDGE).job)
    assert (gang.job.phase, gang.job.cause) == ("failed", None)


def test_an_agent_from_before_a_requeue_does_not_put_its_verdict_back():
    ended = JOB.replace(phase="stopped")
    later = allocation.requeued(ended, SECOND, 0)
    assert store_loss.compare(ended, later) == "superseded"
    assert store_loss.compare(later, ended) == "lost"


@pytest.mark.parametrize("reporter", ["a", "s"])
def test_one_agent_that_learns_of_the_end_stops_the_job(reporter):
    end = AllocationEnd(reason="it was cancelled")
    reports = {reporter: Report(run="r", leaving=15, suspended=True, allocation_end=end)}
    gang = replace(in_phase(stopped("ab", spares="s"), "running"), reports=reports)
    stopping = decide(gang, Timers(), JUDGE).job
    assert (stopping.phase, stopping.stop.planned) == ("restarting", True)
    ended = decide(replace(gang, job=stopping), Timers(), JUDGE).job
    assert ended.reason == "the job was stopped in round 1 (it was cancelled)."


def test_a_job_whose_agents_are_killed_before_its_verdict_has_stopped_and_loses_no_more_time():
    account = Account(launched=100, until=160, seconds={"training": 60})
    end = AllocationEnd(reason="it was cancelled")
    job = JOB.replace(phase="restarting", shutdown={"allocation_end": end}, account=account)
    told = history(View("job", job, Roster(None, Keys("/", "job"))), now=1000)
    assert (told["phase"], told["elapsed"]) == ("stopped", 60)


@pytest.mark.parametrize(
    ("provider", "policy", "seconds"),
    [
        ("spares", {}, 30),
        ("slurm", {}, 630),
        ("spares", {"timeouts": {"join": 300}}, 300),
        ("slurm", {"timeouts": {"join": 3600}}, 3600),
    ],
)
def test_how_long_a_gang_waits_for_a_node_before_it_asks_for_a_requeue(provider, policy, seconds):
    policy = ConfiguredPolicy(RestartPolicy(**policy), provider, allocated=2, requeues=True)
    gang = in_phase(without(stopped("ab"), "b"), "waiting", round=2, layout={"tasks": (TASK,)})
    while not isinstance(outcome := decide(gang, Timers(phase=seconds - 1), policy), Wait):
        gang = replace(gang, job=outcome.job, requests={**gang.requests, **outcome.requests})
    job = decide(gang, Timers(phase=seconds), policy).job
    assert (job.phase, job.shutdown.allocation_end.requeue) == ("failed", True)


def test_agents_that_never_came_are_waited_for_long_and_are_no_reason_for_a_requeue():
    policy = ConfiguredPolicy(RestartPolicy(), allocated=2, requeues=True)
    gang = Gang(Job(run="r", spec=FIRST), members={"n": NEWCOMER.replace(ready_for=1)})
    assert isinstance(decide(gang, Timers(phase=1799), policy), Wait)
    job = decide(gang, Timers(phase=1800), policy).job
    assert (job.phase, job.shutdown.allocation_end) == ("failed", None)


@pytest.mark.parametrize(
    ("allocated", "excluded", "is_requeued"), [(2, "", False), (3, "b", False), (2, "b", True)]
)
def test_a_slow_launch_is_given_up_only_if_all_agents_are_there_and_too_few_may_be_used(
    allocated, excluded, is_requeued
):
    """The second agent has only just come, and is not ready yet."""
    members = {
        node: NEWCOMER.replace(agent=node, node=node, ready_for=ready_for)
        for node, ready_for in (("a", 1), ("b", 0))
    }
    excluded = {node: Exclusion(node=node, reason="") for node in excluded}
    gang = Gang(Job(run="r", spec=FIRST), members=members, excluded=excluded)
    policy = ConfiguredPolicy(RestartPolicy(), allocated=allocated, requeues=True)
    outcome = decide(gang, Timers(phase=600), policy)
    assert outcome.job.shutdown.allocation_end.requeue if is_requeued else isinstance(outcome, Wait)


def test_only_the_schedulers_own_drains_end_when_it_resumes_a_node():
    gang = stopped("ab")
    [drain] = allocation.follow_drains(gang, {"a": "a fan", "elsewhere": ""}, "Slurm").exclusions
    assert drain.why == "Slurm drained it (a fan)"
    gang = replace(gang, excluded={"a": drain, "b": Exclusion(node="b", reason="", order="drain")})
    assert allocation.follow_drains(gang, {"a": "a fan"}, "Slurm") is None
    assert allocation.follow_drains(gang, {}, "Slurm").revivals == ("a",)


def test_a_node_is_given_back_only_once_its_snapshots_have_been_fetched():
    excluded = {node: Exclusion(node=node, reason="") for node in "as"}
    gang = replace(in_phase(stopped("ab", spares="s"), "running"), excluded=excluded)
    assert allocation.nodes_to_give_back(gang) == {"s"}
    gang = in_phase(gang, "running", training={"reached": 40})
    assert not allocation.nodes_to_give_back(gang)
    state = StateProgress(first_step=40, snapshot=TimedStep(step=40))
    gang = replace(gang, progress=RoundProgress(start=1, step=41, state=state))
    assert not allocation.nodes_to_give_back(gang)  # Other ranks may still be fetching.
    state = state.replace(snapshot=TimedStep(step=41))
    gang = replace(gang, progress=RoundProgress(start=1, step=41, state=state))
    assert allocation.nodes_to_give_back(gang) == {"s"}
    assert not allocation.nodes_to_give_back(in_phase(gang, "waiting"))
