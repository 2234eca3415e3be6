"""What the job makes of seat 0's reports on the script's `State`."""

from dataclasses import replace

import pytest

from rendezvous.core import state_news
from rendezvous.records.agents import RoundProgress
from rendezvous.records.state import BufferSizes, JobState, StateProgress, TimedStep
from tests.core.test_decisions import stopped


def running(progress, requeues=0, **state):
    gang = stopped("ab", state=JobState(**state))
    job = gang.job.replace(phase="running", spec=gang.job.spec.replace(requeues=requeues))
    return replace(gang, job=job, progress=RoundProgress(start=1, **progress))


def test_stopped_snapshots_are_announced_once_and_the_warning_goes_with_the_next_snapshot():
    seen = StateProgress(first_step=0, snapshot=TimedStep(step=9), stall="they have stopped")
    decision = state_news.announce(running({"state": seen}))
    assert [event.type for event in decision.events] == ["snapshots_stalled"]
    assert decision.job.warnings == [seen.stall]
    assert state_news.announce(running({"state": seen}, stall=seen.stall)) is None
    mended = running({"state": seen.replace(stall="")}, stall=seen.stall)
    assert state_news.announce(mended).job.warnings == []


@pytest.mark.parametrize(("known", "seen", "told"), [(0, 2, 0), (0, 60, 60), (60, 65, 0)])
def test_all_agents_learn_of_a_notably_longer_save(known, seen, told):
    gang = running({"state": StateProgress(save_seconds=seen)}, save_seconds=known)
    decision = state_news.announce(gang)
    assert (decision.job.state.save_seconds if decision else 0) == told


@pytest.mark.parametrize("began_afresh", [True, False])
def test_a_trainer_without_a_state_shows_whether_a_requeue_began_at_step_0(began_afresh):
    gang = running({"trainer_step": 7, "trainer_began_afresh": began_afresh}, requeues=1)
    assert (state_news.announce(gang).job.state.first_step == 0) == began_afresh


@pytest.mark.parametrize(
    ("known", "seen", "step", "is_recorded"),
    [
        (0, 500, 2, True),
        (0, 500, 1, False),
        (0, 1, 2, False),
        (500, 550, 2, False),
        (500, 1500, 2, True),
    ],
)
def test_buffer_sizes_change_the_jobs_record_only_when_they_grow_notably(
    known, seen, step, is_recorded
):
    sizes = BufferSizes(own=seen << 20)
    state = StateProgress(first_step=1, snapshot=TimedStep(step=step), buffer_sizes=sizes)
    decision = state_news.announce(
        running({"state": state}, buffer_sizes=BufferSizes(own=known << 20))
    )
    assert (decision and decision.job.state.buffer_sizes) == (sizes if is_recorded else None)
