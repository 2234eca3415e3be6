"""The corners of the rule of `timeouts.hang: auto`, which the seeded jobs do not come to."""

from dataclasses import replace

import pytest

from elastic_agent.monitor.pause_watch import PauseWatch, Sample
from elastic_agent.monitor.readings import Reading
from elastic_agent.monitor.steps import StepMeter
from elastic_agent.monitor.usage import ProcessUsage
from rendezvous.core import pauses, rhythm
from rendezvous.core.gang import Gang
from rendezvous.records.agents import Report, RoundProgress, Seat
from rendezvous.records.faults import Fault
from rendezvous.records.job import Job
from rendezvous.records.pauses import GroupPosition, Guess, PastPause, Pause, Rhythm
from rendezvous.records.spec import JobSpec, Task
from rendezvous.records.state import StateProgress, TimedStep


def gang_of(*reports, learned=None, **job):
    """Each of `reports` is the `Pause` or `PastPause` of one seat."""
    task = Task(role="r", script="s")
    seats = {
        str(n): Seat(number=n, agent=str(n), node=f"n{n}", address="", task=task, role_index=n)
        for n in range(len(reports))
    }
    job = Job(run="r", spec=JobSpec(size=len(seats), workers_per_seat=1), round=2, **job)
    written = {
        str(n): Report(run="r", round=2, has_joined=True).replace(
            **{"past_pause" if isinstance(one, PastPause) else "pause": one}
        )
        for n, one in enumerate(reports)
    }
    return Gang(job.replace(rhythm=learned or Rhythm()), seats, seats, written)


def waiting(group="0", number=9, *, has_started=True, **others):
    """A rank at that collective, which has entered `others` in other groups. Each has two ranks."""
    groups = {name: GroupPosition(size=2, entered=count) for name, count in others.items()}
    entered = number if has_started else number - 1
    return Pause(
        seconds=30,
        signs={0: "waiting"},
        places=("backward",),
        groups=groups | {group: GroupPosition(size=2, entered=entered, unfinished=number)},
        collectives=100,
        has_stepped=True,
    )


STUCK = waiting(has_started=False).replace(signs={0: "gpu stuck"})
IDLE = Pause(seconds=30, signs={0: "idle"}, places=("load",), is_restart_cheap=True)


def evidence(*reports, **details):
    ending = pauses.to_end(gang_of(*reports, **details))
    return ending and ending[1].early


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        pytest.param([waiting(), waiting()], "collective", id="the same collective"),
        pytest.param([waiting(), waiting(number=10)], "collective", id="one has got through"),
        pytest.param(
            [waiting("a"), waiting("a", b=3), waiting("b", 4)], "collective", id="other groups"
        ),
        pytest.param([waiting("a", b=8), waiting("b", a=8)], None, id="each awaits the other"),
        pytest.param([waiting().replace(has_stepped=False)] * 2, None, id="before the first step"),
        pytest.param([waiting("a", b=8), waiting("b")], None, id="a peer is in another program"),
        pytest.param([waiting(), None], None, id="a seat works"),
        pytest.param([waiting(), IDLE], None, id="a seat has no snapshot"),
        pytest.param([waiting(), STUCK], "gpu", id="one GPU is stuck"),
        pytest.param([STUCK, STUCK], None, id="all GPUs look stuck"),
        pytest.param([waiting(), STUCK, IDLE], None, id="a GPU may wait for an idle rank"),
        pytest.param([Pause(seconds=30, is_restart_cheap=True)], None, id="all have exited"),
        pytest.param([IDLE, IDLE.replace(signs={})], None, id="one has finished"),
        pytest.param([None, Pause(seconds=30, signs={1: "stopped"})], "stopped", id="stopped"),
    ],
)
def test_what_counts_as_clear_evidence(reports, expected):
    assert evidence(*reports) == expected


def test_snapshots_do_not_make_a_restart_cheap_if_a_resume_has_changed_the_result():
    assert evidence(IDLE) == "idle"
    assert evidence(IDLE, resume_checks={"inexact_resumes": 1}) is None


@pytest.mark.parametrize(
    ("earlier", "is_ended"),
    [
        ({"collectives": 100}, False),
        ({"collectives": 500}, False),  # The script has resumed from its own checkpoint since.
        ({"collectives": 99}, True),
        ({"collectives": 100, "places": ("barrier",)}, True),
        ({"collectives": 5, "repeated_in": 2}, False),
    ],
)
def test_clear_evidence_is_not_acted_on_twice_at_one_place(earlier, is_ended):
    guess = Guess(round=1, evidence="collective", places=("backward",)).replace(**earlier)
    assert bool(evidence(waiting(), waiting(), learned=Rhythm(guesses=(guess,)))) == is_ended


@pytest.mark.parametrize(
    ("guess", "cause", "is_kept"),
    [
        ({"collectives": 99}, "crash", False),
        ({"collectives": 101}, "crash", True),
        ({"collectives": 99, "evidence": "idle"}, "crash", True),
        ({"repeated_in": 1}, "hang", True),  # The job has come through that pause.
        ({"repeated_in": 2}, "preempted", True),
        ({"repeated_in": 2}, "hang", False),
        ({"repeated_in": 2}, "node_lost", False),
    ],
)
def test_a_guess_is_forgotten_once_it_has_proved_right(guess, cause, is_kept):
    learned = Rhythm(guesses=(Guess(round=1, evidence="gpu").replace(**guess),))
    gang = gang_of(None, learned=learned, is_stalled=True)
    gang = replace(gang, progress=RoundProgress(start=0, collectives=100))
    assert bool(pauses.after_round(gang, gang.job, Fault(kind=cause)).rhythm.guesses) == is_kept


def test_only_the_time_that_all_seats_have_spent_in_a_collective_is_learned():
    early, late = (PastPause(start=start, end=400, kind="collective") for start in (100, 392))
    assert rhythm.limit(rhythm.learn(gang_of(early, late)), "collective") == 80
    assert rhythm.learn(gang_of(early, late.replace(start=10, end=50))) == Rhythm()


def usual_step(gaps):
    meter, now = StepMeter(), 0
    for collectives, gap in enumerate([0, *gaps], 1):
        meter.add(0, collectives, now := now + gap)
    return meter.usual


def test_a_plain_scripts_step_is_its_recurring_gap_between_collectives():
    assert usual_step([20, 0.5, 0.5, 0.5] * 5) == pytest.approx(20, abs=1)
    assert usual_step([600, 5, 5, 5, 300, 5, 5, 5]) == 5
    assert usual_step([600]) == 0


WAITS = Reading(0, None, True, "waiting", {"0": 9}, unfinished={"0": 9}, waits_on_gpu=True)


def watch_for_a_minute(sample_at):
    watch = PauseWatch()
    for idle in range(3, 60, 2):
        watch.follow([WAITS], step=0, state=None, age=idle, idle=idle)
        watch.add(sample_at(idle))
    return watch


def is_quiet(sample_at):
    return watch_for_a_minute(sample_at).pause(Rhythm(), None) is not None


def test_a_rank_that_spins_in_a_collective_is_quiet_and_one_that_compiles_meanwhile_is_not():
    spinning = {0: ProcessUsage(cpu=2, cpu_by_process={0: 2})}
    assert is_quiet(lambda _: Sample([WAITS], spinning))
    assert not is_quiet(lambda idle: Sample([replace(WAITS, place=str(idle))], spinning))


@pytest.mark.parametrize("work", [{"cpu": 4}, {"disk": 10**6}, {"network": {7: 10**6}}])
def test_the_work_of_a_waiting_ranks_children_counts(work):
    usage = replace(ProcessUsage(cpu=2, cpu_by_process={0: 2}), **work)
    assert not is_quiet(lambda _: Sample([WAITS], {0: usage}))


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_restart_is_not_cheap_once_the_script_has_closed_its_state(is_closed):
    watch, reading = PauseWatch(), Reading(0, None, True, "outside", is_state_closed=is_closed)
    for idle in range(3, 60, 2):
        state = StateProgress(first_step=0, snapshot=TimedStep(step=9))
        watch.follow([reading], step=9, state=state, age=idle, idle=idle)
        watch.add(Sample([reading], {0: ProcessUsage()}))
    assert watch.pause(Rhythm(), None).is_restart_cheap != is_closed


def test_a_rank_in_a_debugger_is_left_alone():
    outside = Reading(0, None, True, "outside")
    assert is_quiet(lambda _: Sample([outside], {0: ProcessUsage()}))
    assert not is_quiet(lambda _: Sample([outside], {0: ProcessUsage(is_traced=True)}))
    in_pdb = replace(outside, is_in_debugger=True)
    assert not is_quiet(lambda _: Sample([in_pdb], {0: ProcessUsage()}))


def test_time_that_could_not_be_measured_does_not_count_as_quiet():
    assert not is_quiet(lambda idle: Sample([WAITS], {0: ProcessUsage()}) if idle > 50 else None)


@pytest.mark.parametrize(("failure", "is_learned"), [(None, True), ("timeout", False)])
def test_a_pause_that_ends_in_a_timeout_teaches_nothing(failure, is_learned):
    watch = watch_for_a_minute(lambda _: Sample([WAITS], {0: ProcessUsage()}))
    for age in range(60, 65):
        reading = replace(WAITS, counts={"0": age}, failure=failure)
        watch.follow([reading], step=0, state=None, age=age, idle=0)
    assert bool(watch.past_pause) == is_learned
