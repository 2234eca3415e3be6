"""What the arbiter makes of a run's resumes."""

from dataclasses import replace

from rendezvous.core import resumes
from rendezvous.core.allocation import requeued
from rendezvous.core.decide import decide
from rendezvous.core.gang import Decision, Timers
from rendezvous.records.agents import Report
from rendezvous.records.faults import Fault, stop_for
from rendezvous.records.state import Resume
from tests.core.test_decisions import JUDGE, stopped

EXACT = Resume(step=7, source="memory", resumed="exact", hardware="H100")
INEXACT = Resume(step=7, source="memory", resumed="inexact", difference="the inputs differ.")
OTHER_OUTPUTS = INEXACT.replace(has_other_outputs=True)


class Run:
    def __init__(self):
        self.job, self.events = stopped("ab").job, []

    def resumes(self, resume, hardware="H100"):
        """Go through one round, whose workers halt as its rules say. Return whether they did."""
        rules, number = resumes.rules(self.job), self.job.round
        halts = resume.has_other_outputs and (rules.retries or hardware in rules.fails_on)
        report = Report(run="r", round=number, resume=resume.replace(has_halted=halts))
        gang = replace(stopped("ab"), job=self.job.replace(phase="running"), reports={"a": report})
        gang = self._settled(gang, number)
        assert gang.job.phase == ("restarting" if halts else "running")
        if not halts:
            cause = Fault(kind="node_lost")
            gang = replace(gang, job=gang.job.replace(phase="restarting", cause=cause))
        self.job = self._settled(gang, number + 1).job
        return halts

    def _settled(self, gang, ready_for):
        members = {name: m.replace(ready_for=ready_for) for name, m in gang.members.items()}
        gang = replace(gang, members=members)
        while isinstance(decision := decide(gang, Timers(), JUDGE), Decision):
            gang = replace(gang, job=decision.job)
            self.events += decision.events
        return gang


def test_an_inexact_resume_is_announced_once_and_outlasts_exact_ones_and_a_requeue():
    run = Run()
    assert not any(map(run.resumes, [INEXACT, INEXACT, EXACT]))
    assert [event.round for event in run.events if event.type == "resumed_inexactly"] == [1, 2]
    ends = [event.resume.resumed for event in run.events if event.type == "restarting"]
    assert ends == ["inexact", "inexact", "exact"]
    [warning] = requeued(run.job, run.job.spec, now=1).warnings
    assert "round 2 has RESUMED INEXACTLY at step 7" in warning and "1 inexact resume" in warning


def test_a_cold_restart_that_cures_other_outputs_is_free_and_later_ones_are_cold_too():
    run = Run()
    assert run.resumes(OTHER_OUTPUTS) and resumes.why_cold(run.job)
    assert (run.job.counters.budget_used, run.job.suspects) == (0, ())
    assert not run.resumes(EXACT)
    assert resumes.why_cold(run.job) and not run.job.warnings


def test_other_outputs_in_cold_workers_too_fail_a_job_that_was_exact_on_that_hardware():
    run = Run()
    assert list(map(run.resumes, [EXACT, OTHER_OUTPUTS, OTHER_OUTPUTS])) == [False, True, True]
    assert run.job.phase == "failed" and "Undo the change" in run.job.reason


def test_any_other_job_goes_on_with_a_warning_and_is_not_tried_cold_again():
    for earlier in (EXACT.replace(hardware="A100"), EXACT.replace(step=0)):
        run = Run()
        halts = list(map(run.resumes, [earlier, *[OTHER_OUTPUTS] * 3]))
        assert halts == [False, True, False, False]
        assert run.job.warnings and not (run.job.verdict or resumes.why_cold(run.job))


def test_the_round_after_an_operators_restart_is_not_checked():
    job = stopped("ab", cause=stop_for("restart")).job
    assert not resumes.rules(job).is_checked
