"""A seeded job with pauses of many kinds, played to the real `PauseWatch` and `core.pauses`.

There is no store and no event loop, so that thousands of jobs of several hours can be played.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from elastic_agent.monitor.pause_watch import SAMPLE_EVERY, PauseWatch, Sample
from elastic_agent.monitor.readings import Reading
from elastic_agent.monitor.usage import ProcessUsage, Usage
from rendezvous.core import pauses
from rendezvous.core.gang import Gang, Limits
from rendezvous.records.agents import Report, RoundProgress, Seat
from rendezvous.records.job import Job
from rendezvous.records.spec import JobSpec, Task
from rendezvous.records.state import StateProgress, TimedStep

STEPS = 24
POLL = 0.5
# The pauses of a healthy job, and what a late rank may use during each.
KINDS = {
    "compile": ("cpu",),
    "evaluate": ("cpu", "gpu", "nothing"),  # perhaps on a server that it only waits for
    "save": ("disk", "fsync", "network", "snapshot server", "nothing"),
    "download": ("network", "nothing"),
    "gather": ("collective",),  # All ranks are in one long collective, which moves data.
}
HANGS = ("stopped", "keeper", "gpu", "link", "sleep")
SOME_USE = {  # per second, just above the noise
    "cpu": {"cpu": 0.3},
    "disk": {"disk": 100_000},
    "network": {"network": 25_000},
}


@dataclass(frozen=True)
class Activity:
    """What keeps the `late` ranks from the next collective."""

    kind: str
    uses: str
    late: frozenset
    seconds: float = math.inf
    duty: float = 1.0  # the share of each 15 s in which they use anything


class RoundEndedError(Exception):
    pass


@dataclass
class Outcome:
    needless: Counter = field(default_factory=Counter)  # restarts, by the kind of pause
    hang: str = ""
    ended_after: float = math.inf  # the seconds from the hang to the end of its round
    stalled_after: float = math.inf


class RhythmicJob:
    def __init__(self, random):
        self.random = random
        self.size, self.per_seat = random.choice([(2, 1), (2, 2), (3, 1), (1, 2)])
        self.ranks = range(self.size * self.per_seat)
        self.is_nccl, self.has_snapshots = random.random() < 0.5, random.random() < 0.5
        self.step_seconds = self._varied(0.1)
        self.habits = [self._habit(kind) for kind in KINDS if random.random() < 0.6]
        self.hang, self.hang_at = random.choice(HANGS), random.randrange(8, STEPS)
        if self.hang == "gpu" and not self.is_nccl:
            self.hang = "link"
        self.outcome = Outcome(hang=self.hang)
        self.job = Job(run="r", spec=JobSpec(size=self.size, workers_per_seat=self.per_seat))
        task = Task(role="r", script="s")
        self.seats = {
            f"a{n}": Seat(
                number=n, agent=f"a{n}", node=f"n{n}", address="", task=task, role_index=n
            )
            for n in range(self.size)
        }

    def _varied(self, least):
        return least * 100 ** self.random.random()

    def _habit(self, kind):
        """Return a pause with its shortest length, and the steps before which it comes."""
        random = self.random
        late = random.choice([{0}, {random.choice(self.ranks)}, set(self.ranks)])
        uses, duty = random.choice(KINDS[kind]), random.choice([1.0, 1.0, 0.5])
        if uses == "snapshot server" and not self.has_snapshots:
            uses = "disk"
        late = () if uses == "collective" else late
        habit = Activity(kind, uses, frozenset(late), random.uniform(1, 6), duty)
        return habit, range(random.randrange(8), STEPS, random.choice([5, 9, STEPS]))

    def run(self):
        """Play rounds until the real hang has been dealt with. Pauses vary from round to round."""
        first = 0
        while True:
            try:
                self._round(first)
            except RoundEndedError:
                if self._activity.kind in HANGS:
                    self.outcome.ended_after = self._idle
                    return self.outcome
                self.outcome.needless[self._activity.kind] += 1
                if self.outcome.needless.total() > 2 * len(KINDS):
                    return self.outcome
                first = self._step if self.has_snapshots else 0
            else:
                return self.outcome

    def _round(self, first):
        self._watches = {agent: PauseWatch() for agent in self.seats}
        self._reports = {a: Report(run="r", round=self.job.round) for a in self.seats}
        self._first, self._age, self._collectives = first, 0.0, 5
        for step in range(first, self.hang_at):
            self._step = step
            for habit, steps in self.habits:
                if step in steps:
                    self._pause(replace(habit, seconds=self._varied(habit.seconds)))
            seconds = self.step_seconds * self.random.uniform(0.8, 1.2)
            self._pause(Activity("step", "cpu", frozenset(self.ranks), seconds))
        self._step = self.hang_at
        late = () if self.hang == "link" else [self.random.choice(self.ranks)]
        self._pause(Activity(self.hang, "nothing", frozenset(late), seconds=7000))

    def _pause(self, activity):
        """Poll as an agent does, but less often in a long pause."""
        self._activity, self._idle, self._collectives = activity, 0.0, self._collectives + 1
        self._poll(0.0)
        began = self._age
        while (interval := max(SAMPLE_EVERY, self._idle / 20)) < activity.seconds - self._idle:
            self._idle += interval
            self._age = began + self._idle
            self._poll(interval)
            if activity.kind in HANGS and self.job.is_stalled:
                self.outcome.stalled_after = self._idle
                return
        self._age = began + activity.seconds

    def _poll(self, interval):
        step, state = 0, None
        if self.has_snapshots:
            step = self._step
            state = StateProgress(first_step=self._first, snapshot=TimedStep(step=step))
        reports = dict(self._reports)
        for agent, watch in self._watches.items():
            first_rank = self.seats[agent].number * self.per_seat
            ranks = range(first_rank, first_rank + self.per_seat)
            readings = [self._reading(rank) for rank in ranks]
            watch.follow(readings, step=step, state=state, age=self._age, idle=self._idle)
            if watch.is_sample_due(self.job.rhythm):
                watch.add(self._sample(readings, interval if watch.is_sampling else 0))
            pause = watch.pause(self.job.rhythm, reports[agent].pause)
            if (pause, watch.past_pause) != (reports[agent].pause, reports[agent].past_pause):
                news = {"pause": pause, "past_pause": watch.past_pause, "has_joined": True}
                reports[agent] = reports[agent].replace(**news)
        if reports != self._reports or not self._idle:
            self._reports = reports
            self._decide()

    def _decide(self):
        progress = RoundProgress(start=0, usual_step=self._watches["a0"].usual_step)
        gang = Gang(self.job, self.seats, self.seats, self._reports, progress=progress)
        while decision := pauses.follow(gang, Limits()):
            gang = replace(gang, job=decision.job)
        self.job = gang.job
        if ending := pauses.to_end(gang):
            job = pauses.after_round(gang, *ending)
            self.job = job.replace(round=job.round + 1, is_stalled=False)
            raise RoundEndedError

    def _reading(self, rank):
        activity, is_late = self._activity, rank in self._activity.late
        is_stuck = is_late and activity.kind == "gpu"
        is_waiting = is_stuck or not is_late
        return Reading(
            rank,
            progress=None,
            has_joined=True,
            state="waiting" if is_waiting else "outside",
            counts={"0": self._collectives - is_late},
            beats=self._step - self._first if self.has_snapshots else 0,
            pid=rank,
            group_sizes={"0": len(self.ranks)},
            place=activity.kind if is_late else "all_reduce",
            unfinished={"0": self._collectives} if is_waiting else {},
            device_stuck=is_stuck,
            waits_on_gpu=is_waiting and self.is_nccl,
        )

    def _sample(self, readings, interval):
        activity = self._activity
        # An interval that is longer than a burst stands for several samples.
        is_on = interval > 7 or self._idle % 15 < 15 * activity.duty
        uses = activity.uses if is_on and interval else "nothing"
        ranks = {reading.rank: self._usage(reading, uses, interval) for reading in readings}
        is_late_seat = any(reading.rank in activity.late for reading in readings)
        is_saving = uses == "snapshot server"
        is_gpu_working = (uses == "gpu" and is_late_seat) or (uses == "collective" and self.is_nccl)
        server = ProcessUsage(disk=int(1e6 * interval * is_saving))
        return Sample(readings, ranks, server, Usage(is_gpu_working=is_gpu_working))

    def _usage(self, reading, uses, interval):
        random, kind, rank = self.random, self._activity.kind, reading.rank
        is_late = rank in self._activity.late
        rates = {"cpu": random.uniform(0, 0.03), "disk": random.randrange(4000)}
        rates["network"] = random.randrange(1000)
        if reading.waits_on_gpu:
            rates["cpu"] += 2.0  # NCCL's proxy thread and the wait for the GPU both spin.
        if is_late:
            rates |= SOME_USE.get(uses, {})
        elif uses == "collective" and not self.is_nccl:
            rates |= SOME_USE["network"]
        return ProcessUsage(
            cpu=rates["cpu"] * interval,
            cpu_by_process={rank: 2.0 * interval * reading.waits_on_gpu},
            disk=int(rates["disk"] * interval),
            network={rank: int(rates["network"] * interval)},
            waits_for_disk=is_late and uses == "fsync",
            worker=rank,
            stopped=[rank] if is_late and kind == "stopped" else [],
            is_keeper_stopped=is_late and kind == "keeper",
        )
