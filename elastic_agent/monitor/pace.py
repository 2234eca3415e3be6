"""Pure: how long a round's workers have trained, and how much of it each spent waiting."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from elastic_agent.monitor.readings import Reading
from rendezvous.records import Pace

# A window is cut into this many parts, of which the median counts. So a rank that keeps the others
# waiting once, as for a checkpoint or an evaluation, does not look slow.
PARTS = 5
# Starting takes a few collectives too, such as a barrier and DDP's broadcast.
_STARTING_ADVANCES = 4


class WorkTimer:
    """Counts the time in which the workers were training, and neither starting nor stuck."""

    def __init__(self) -> None:
        self._alone = 0.0  # the seconds of a script that has no torch, and so shows no steps
        self._confirmed = self._unconfirmed = 0.0
        self._advances = self._position = 0
        self._has_joined = False

    @property
    def seconds(self) -> float:
        if not self._has_joined:
            return self._alone
        return self._confirmed if self._advances > _STARTING_ADVANCES else 0.0

    def add(self, readings: Sequence[Reading], elapsed: float) -> None:
        self._has_joined |= any(reading.has_joined for reading in readings)
        has_ended = bool(readings) and all(reading.state == "ended" for reading in readings)
        if has_ended or any(reading.is_starting or reading.lingers for reading in readings):
            return
        self._alone += elapsed
        self._unconfirmed += elapsed if self._advances else 0
        if (position := position_of(readings)) != self._position:
            self._position, self._advances = position, self._advances + 1
            self._confirmed, self._unconfirmed = self._confirmed + self._unconfirmed, 0.0


class PaceMeter:
    """Windows begin at the first collective, so they end at about the same time on every seat."""

    def __init__(self, window: float) -> None:
        self._part_lasts = window / PARTS
        self._began: float | None = None
        self._part = self._window_samples = 0
        self._samples, self._busy = Counter[int](), Counter[int]()  # by rank, in this part
        self._collectives: dict[int, int] = {}  # by rank
        self._has_advanced: set[int] = set()
        self._shares: dict[int, list[float]] = defaultdict(list)  # by rank, of this window's parts

    def add(self, readings: Sequence[Reading], now: float) -> Pace | None:
        """Take a sample. Return the pace in the window that has ended, if one has."""
        readings = [r for r in readings if any(r.counts.values()) and r.state != "ended"]
        if self._began is None and not readings:
            return None
        self._began = now if self._began is None else self._began
        part = int((now - self._began) / self._part_lasts)
        pace = self._begin_part(part) if part != self._part else None
        self._window_samples += 1
        for reading in readings:
            rank, collectives = reading.rank, _collectives_of(reading)
            self._samples[rank] += 1
            self._busy[rank] += not reading.is_held_up
            if collectives != self._collectives.get(rank):
                self._collectives[rank] = collectives
                self._has_advanced.add(rank)
        return pace

    def _begin_part(self, part: int) -> Pace | None:
        # A rank that makes no collectives never waits, and yet holds nobody up.
        for rank in self._has_advanced:
            self._shares[rank].append(self._busy[rank] / self._samples[rank])
        self._samples, self._busy, self._has_advanced = Counter(), Counter(), set()
        window, self._part = self._part // PARTS, part
        if part // PARTS == window:
            return None
        shares = {rank: parts for rank, parts in self._shares.items() if len(parts) > PARTS / 2}
        busy = {rank: round(median(parts), 3) for rank, parts in shares.items()}
        pace = Pace(window=window, samples=self._window_samples, busy=busy)
        self._shares, self._window_samples = defaultdict(list), 0
        return pace


def position_of(readings: Sequence[Reading]) -> int:
    """A number that rises while the workers train, and not while they import or exit."""
    return sum(reading.beats + _collectives_of(reading) for reading in readings)


def _collectives_of(reading: Reading) -> int:
    """A number that rises when a collective is enqueued, and when one ends."""
    return sum(reading.counts.values()) + reading.ended
