"""The small pure helpers behind the verdicts, and races that the simulation rarely meets."""

from dataclasses import replace

import pytest

from rendezvous.core import rollbacks, sightings, snapshots, step_rules, strikes
from rendezvous.core.decide import decide
from rendezvous.core.gang import Timers
from rendezvous.records.account import Account
from rendezvous.records.agents import Report
from rendezvous.records.bad_steps import (
    RollbackOrder,
    RollbackResult,
    ScriptError,
    StepHistory,
    Suspect,
    Trial,
    TrialPassed,
)
from rendezvous.records.state import HeldSnapshot, HeldState, JobState, StateProgress, TimedStep
from tests.core.test_decisions import JUDGE, stopped
from tests.simulation.steps import non_finite


def origin(rank, step=5):
    return non_finite(rank, step, is_origin=True)


def spread(rank, step=5):
    return non_finite(rank, step, is_origin=False)


def seeing(gang, **found):
    reports = {agent: Report(run="r", round=1, bad_step=bad) for agent, bad in found.items()}
    return replace(gang, reports=reports)


@pytest.mark.parametrize(
    ("reports", "rank", "alike"),
    [
        ([spread(0), origin(1)], 1, 1),
        ([origin(0, step=6), spread(1)], 1, 1),
        ([spread(0, step=4).replace(evidence="none"), spread(1)], 1, 1),
        ([origin(2), origin(1), spread(0)], 1, 2),
    ],
)
def test_the_best_evidence_of_the_earliest_step_is_kept(reports, rank, alike):
    best = sightings.combined(reports)
    assert (best.rank, best.alike, best.reporters) == (rank, alike, len(reports))


@pytest.mark.parametrize(
    ("found", "where", "has_origin"),
    [
        ({"a": spread(0), "b": origin(1), "c": spread(2)}, "on rank 1 (b):", True),
        ({"b": origin(1), "c": origin(2)}, "on rank 1 (b) and 1 more:", False),
        ({"b": spread(1)}, "on rank 1 (b):", False),
        ({"a": origin(0), "b": origin(1), "c": origin(2)}, "on every node:", False),
    ],
)
def test_a_sighting_has_an_origin_only_if_the_fault_began_on_one_node(found, where, has_origin):
    sighting = sightings.of_reports(seeing(stopped("abc"), **found))
    assert str(sighting).startswith(f"step 5 went wrong {where}")
    assert (bool(sighting.origin), sighting.is_complete) == (has_origin, len(found) == 3)


@pytest.mark.parametrize(
    ("new", "merged"),
    [
        ((1, 1), ((1, 1), (3, 4), (8, 9))),
        ((5, 5), ((3, 5), (8, 9))),
        ((5, 7), ((3, 9),)),
        ((3, 3), ((3, 4), (8, 9))),
    ],
)
def test_ranges_that_touch_are_merged(new, merged):
    assert rollbacks.with_range(((3, 4), (8, 9)), new) == merged


@pytest.mark.parametrize(("hours", "is_second"), [(23, True), (25, False)])
def test_a_strike_expires_after_a_day(hours, is_second):
    job, _ = strikes.add(stopped("ab", account=Account(launched=1, until=1)).job, "a")
    job, _ = strikes.add(job.replace(account=Account(launched=1, until=hours * 3600)), "a")
    assert job.history("a").has_struck_out == is_second


def test_the_scripts_next_state_inherits_no_skips():
    history = StepHistory(skipped=((3, 3),), skips_used=1, latest=origin(0))
    state = JobState(snapshot=TimedStep(step=1, seen_in=(1, 2)))
    job = rollbacks.for_present_state(stopped("ab", bad_steps=history, state=state))
    assert job.bad_steps == StepHistory(state_number=2, skips_used=1)


def test_the_workers_are_told_after_which_step_the_script_has_raised():
    error = ScriptError(after=7, fingerprint="x", suspect=Suspect(node="a", seat=0, rank=0))
    job = stopped("ab", bad_steps=StepHistory(script_error=error)).job
    assert step_rules.rules(job, is_checked=True).raised_after == 7


def test_the_steps_up_to_the_one_that_showed_the_fault_are_doubtful():
    job = stopped("ab", bad_steps=StepHistory(latest=origin(0).replace(seen_at=6))).job
    assert step_rules.rules(job, is_checked=True).doubtful == (5, 6)


def test_a_report_on_one_rollback_does_not_answer_the_next_order():
    gang = stopped("ab", bad_steps=StepHistory(rollback=RollbackOrder(step=8)))
    report = Report(run="r", round=1, rollback=RollbackResult(restored=8))
    gang = replace(gang, reports={"a": report})
    gang = replace(gang, job=rollbacks.announce(gang).job)
    gang = replace(gang, job=rollbacks.order(gang, RollbackOrder(step=4), "").job)
    assert rollbacks.announce(gang) is None


def test_snapshots_from_before_a_rollback_are_no_sources():
    gang = stopped("ab", bad_steps=StepHistory(rolled_back_in=2))
    for agent, step, round_ in (("a", 90, 1), ("b", 10, 2)):
        held = HeldSnapshot(seat=0, step=step, version="v", round=round_)
        state = HeldState(snapshots=(held,), progress=StateProgress())
        gang.members[agent] = gang.members[agent].replace(snapshots={"state": state})
    assert [member.agent for member in snapshots.sources_by_seat(gang)[0]] == ["b"]


def test_a_verdict_that_comes_after_the_nodes_next_bad_step_costs_no_restart():
    trial = Trial(bad_step=origin(0), suspect=Suspect(node="b", seat=0), stage="other_node")
    gang = seeing(stopped("ab", "s", bad_steps=StepHistory(trial=trial)), b=origin(1, step=6))
    gang.reports["a"] = Report(run="r", round=1, trial_passed=TrialPassed())
    cause = sightings.as_fault(sightings.of_reports(gang))
    verdict = decide(replace(gang, job=gang.job.replace(cause=cause)), Timers(), JUDGE)
    gang = replace(gang, job=verdict.job, excluded={one.node: one for one in verdict.exclusions})
    job = decide(gang, Timers(), JUDGE).job
    assert (list(gang.excluded), job.round, job.counters.budget_used) == (["b"], 2, 0)
