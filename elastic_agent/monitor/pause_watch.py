"""Pure: tells a pause in which a seat's ranks work from one in which they do nothing.

`rendezvous.core.pauses` decides what follows from the `Pause` that is reported.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import get_args

from elastic_agent.monitor.readings import Reading
from elastic_agent.monitor.steps import StepMeter
from elastic_agent.monitor.usage import ProcessUsage, Usage
from elastic_agent.monitor.work import STARTING_ADVANCES
from rendezvous.core import rhythm as rhythms
from rendezvous.core.pauses import merged
from rendezvous.records.pauses import Evidence, GroupPosition, PastPause, Pause, Rhythm, Sign
from rendezvous.records.state import StateProgress, TimedStep

SAMPLE_EVERY = 2.0
# Use below these rates is the background noise of an idle process. All are per second.
IDLE_CPU = 0.05
IDLE_DISK = 16 * 1024
IDLE_NETWORK = 4 * 1024
IDLE_RDMA = 1024 * 1024
# A burst is noise too, if it is no more than these rates allow in this many seconds.
BURST = 5.0
# A restart is cheap if it repeats no more than this many seconds, or `rhythm.STEPS` steps.
CHEAP_RESTART = 120.0
# A collective that fails looks like progress, so a pause is over only if training goes on so long.
PROOF_OF_PROGRESS = 2.0

_MOST_PLACES = 4
_MOST_GROUPS = 32
_NO_PLACE = "unknown"  # of a rank that cannot say where it is


@dataclass(frozen=True)
class Sample:
    """What a seat's processes have done since the last sample."""

    readings: Sequence[Reading]  # one for each rank that has a probe, from `Probes.locate`
    ranks: Mapping[int, ProcessUsage]  # of the workers that have not exited
    snapshot_server: ProcessUsage = field(default_factory=ProcessUsage)
    node: Usage = field(default_factory=Usage)


class _Noise:
    """A leaky bucket, which overflows when the use of a resource is more than background noise."""

    def __init__(self) -> None:
        self._level = 0.0

    def overflows(self, use: float, seconds: float) -> bool:
        """`use` is the number of seconds for which an idle process could have used as much."""
        level = max(0.0, self._level + use - seconds)
        self._level = 0.0 if level > BURST else level
        return level > BURST


@dataclass
class _Watch:
    """One pause. Its times are seconds since the last progress."""

    first_sampled_at: float
    sampled_at: float
    worked_at: float = 0.0  # when a rank last worked, or the signs changed
    moved_at: float = 0.0  # when a collective last moved data
    stopped_at: float | None = None  # when a stopped rank was first seen
    signs: dict[int, Sign] = field(default_factory=dict)
    readings: dict[int, Reading] = field(default_factory=dict)  # by rank
    places: Counter[str] = field(default_factory=Counter)  # seen since `worked_at`
    work: dict[int, _Noise] = field(default_factory=dict)  # by rank
    transfers: _Noise = field(default_factory=_Noise)
    saving: _Noise = field(default_factory=_Noise)


class PauseWatch:
    """Follows one seat through one round. `age` is the seconds since the round began."""

    def __init__(self) -> None:
        self.past_pause: PastPause | None = None
        self._steps = StepMeter()
        self._watch: _Watch | None = None
        self._unproven: PastPause | None = None
        self._age = self._idle = 0.0
        self._step = self._collectives = self._position = 0
        self._has_stepped = False
        self._snapshot: TimedStep | None = None
        self._snapshot_at: float | None = None  # None unless snapshots hold the state

    @property
    def usual_step(self) -> float:
        return self._steps.usual

    def follow(
        self,
        readings: Sequence[Reading],
        *,
        step: int,
        state: StateProgress | None,
        age: float,
        idle: float,
    ) -> None:
        """Call this at every poll. `idle` is the seconds since the last progress."""
        if self._watch and not idle:
            self._unproven = self._as_past(self._watch, age) or self._unproven
            self._watch = None
        self._age, self._idle, self._step = age, idle, step

        beats = max((reading.beats for reading in readings), default=0)
        position = sum(reading.beats + reading.collectives for reading in readings)
        self._collectives = max((sum(r.counts.values()) for r in readings), default=0)
        self._has_stepped |= beats > 0 or self._collectives > STARTING_ADVANCES
        self._steps.add(step, self._collectives + beats, age)
        if any(reading.failure or reading.lingers for reading in readings):
            self._unproven = None
        ended = self._unproven
        if ended and position > self._position and age - ended.end >= PROOF_OF_PROGRESS:
            self.past_pause, self._unproven = ended, None
        self._position = position

        # What a script does after its training, such as publishing the model, must not be repeated.
        is_closed = any(reading.is_state_closed for reading in readings)
        if is_closed or not (state and state.first_step is not None and not state.stall):
            self._snapshot, self._snapshot_at = None, None
        elif state.snapshot != self._snapshot:
            self._snapshot, self._snapshot_at = state.snapshot, age

    @property
    def is_sampling(self) -> bool:
        return self._watch is not None

    def is_sample_due(self, rhythm: Rhythm) -> bool:
        if self._watch:
            return self._idle - self._watch.sampled_at >= SAMPLE_EVERY
        return self._idle >= rhythms.unusual_after(rhythm)

    def add(self, sample: Sample | None) -> None:
        """Pass None if the use could not be measured. The next sample then covers this time too."""
        watch = self._watch = self._watch or _Watch(self._idle, self._idle)
        if sample is None:
            if not watch.signs:  # The first sample will show no use, however late it comes.
                watch.worked_at = watch.sampled_at = self._idle
            return
        seconds, watch.sampled_at = self._idle - watch.sampled_at, self._idle
        readings = {r.rank: r for r in sample.readings if r.rank in sample.ranks}
        signs: dict[int, Sign] = {}
        is_working = watch.saving.overflows(_use(sample.snapshot_server), seconds)
        moved = sample.node.rdma / IDLE_RDMA
        for rank, usage in sample.ranks.items():
            reading, before = readings.get(rank), watch.readings.get(rank)
            work = usage
            if reading and _only_waits(reading, before):
                moved += usage.network.get(reading.pid, 0) / IDLE_NETWORK
                work = _besides_waiting(usage, reading.pid)
            is_busy = watch.work.setdefault(rank, _Noise()).overflows(_use(work), seconds)
            is_busy |= usage.is_traced or bool(reading and reading.is_in_debugger)
            signs[rank] = _sign(reading, usage, is_busy)
            is_working |= is_busy
        is_moving = watch.transfers.overflows(moved, seconds) or sample.node.is_gpu_working

        if is_moving:
            watch.moved_at = self._idle
        has_changed = bool(watch.signs) and signs != watch.signs
        if is_working or has_changed or (is_moving and "idle" in signs.values()):
            watch.worked_at, watch.places = self._idle, Counter()
        watch.signs, watch.readings = signs, readings
        if not _stopped(signs):
            watch.stopped_at = None
        elif watch.stopped_at is None:
            watch.stopped_at = self._idle
        late = [rank for rank, sign in signs.items() if sign == "idle"] or signs
        watch.places.update(
            {(readings[rank].place if rank in readings else "") or _NO_PLACE for rank in late}
        )

    def pause(self, rhythm: Rhythm, reported: Pause | None) -> Pause | None:
        """Return what to report. That differs from `reported` only if the arbiter must know."""
        if (watch := self._watch) is None:
            return None
        quiet_since, signs = max(watch.worked_at, watch.moved_at), watch.signs
        if watch.stopped_at is not None:
            quiet_since, signs = watch.stopped_at, _stopped(signs)
        limits = (rhythms.limit(rhythm, evidence) for evidence in get_args(Evidence))
        seconds = max((n for n in limits if watch.sampled_at - quiet_since >= n), default=0.0)
        if not seconds:
            return Pause() if reported else None  # There is work again, but still no progress.
        is_cheap = self._is_restart_cheap(self._age - self._idle + quiet_since, rhythm)
        if reported and (reported.seconds, reported.signs) == (seconds, signs):
            return reported.replace(is_restart_cheap=is_cheap)
        groups = merged(map(_positions, watch.readings.values()))
        return Pause(
            seconds=seconds,
            signs=signs,
            places=_commonest(watch.places),
            groups=dict(islice(groups.items(), _MOST_GROUPS)),
            step=self._step,
            collectives=self._collectives,
            has_stepped=self._has_stepped,
            is_restart_cheap=is_cheap,
        )

    def _is_restart_cheap(self, worked_until: float, rhythm: Rhythm) -> bool:
        if self._snapshot_at is None or not self._step:
            return False
        allowed = max(CHEAP_RESTART, rhythms.STEPS * rhythm.usual_step)
        return worked_until - self._snapshot_at <= allowed

    def _as_past(self, watch: _Watch, age: float) -> PastPause | None:
        """Describe the end of a pause, unless the job has nothing to learn from it."""
        if not self._has_stepped or _stopped(watch.signs) or watch.worked_at == watch.sampled_at:
            return None
        # Between long steps the first sample comes late, and the ranks may have worked until then.
        start = max(watch.worked_at, watch.first_sampled_at - rhythms.SHORTEST_UNUSUAL)
        pause = PastPause(
            start=round(self._age - self._idle + start, 1),
            end=round(age, 1),
            kind="idle" if "idle" in watch.signs.values() else "waiting",
            places=_commonest(watch.places),
        )
        is_inside = (reading.unfinished for reading in watch.readings.values())
        if set(watch.signs.values()) == {"waiting"} and all(is_inside):
            return pause.replace(kind="collective")
        return pause


def _only_waits(reading: Reading, before: Reading | None) -> bool:
    """A rank may also compute while a collective is pending, as after an asynchronous receive."""
    if reading.state != "waiting" or (before and before.place != reading.place):
        return False
    return reading.waits_on_gpu or (bool(reading.unfinished) and not reading.is_computing)


def _besides_waiting(usage: ProcessUsage, pid: int) -> ProcessUsage:
    """Leave out what the wait itself uses: NCCL spins, and a wait for a GPU can look like I/O."""
    return replace(
        usage,
        cpu=usage.cpu - usage.cpu_by_process.get(pid, 0.0),
        network={other: count for other, count in usage.network.items() if other != pid},
        waits_for_disk=False,
    )


def _positions(reading: Reading) -> dict[str, GroupPosition]:
    return {
        name: GroupPosition(
            size=size, entered=reading.counts.get(name, 0), unfinished=reading.unfinished.get(name)
        )
        for name, size in reading.group_sizes.items()
    }


def _use(usage: ProcessUsage) -> float:
    """Return for how many seconds an idle process would have to run to use as much."""
    if usage.waits_for_disk:
        return math.inf
    network = sum(usage.network.values())
    return max(usage.cpu / IDLE_CPU, usage.disk / IDLE_DISK, network / IDLE_NETWORK)


def _sign(reading: Reading | None, usage: ProcessUsage, is_busy: bool) -> Sign:
    if usage.worker in usage.stopped or (reading and reading.pid in usage.stopped):
        return "stopped"
    if usage.is_keeper_stopped and not is_busy:
        return "keeper stopped"
    if reading is None or reading.state != "waiting":
        return "idle"
    return "gpu stuck" if reading.device_stuck else "waiting"


def _stopped(signs: Mapping[int, Sign]) -> dict[int, Sign]:
    return {rank: sign for rank, sign in signs.items() if sign in ("stopped", "keeper stopped")}


def _commonest(places: Counter[str]) -> tuple[str, ...]:
    return tuple(place for place, _ in places.most_common(_MOST_PLACES))
