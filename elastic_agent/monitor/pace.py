"""Pure: how much of its time each of a round's workers has spent waiting for the others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from elastic_agent.monitor.readings import Reading
from rendezvous.records.agents import Pace

# A window is cut into this many parts, and their median is reported. So a rank that keeps the
# others waiting only once, as for a checkpoint or an evaluation, does not look slow.
PARTS = 5


class PaceMeter:
    """Measures windows from the first collective, so they end at about one time on every seat."""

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
            rank, collectives = reading.rank, reading.collectives
            self._samples[rank] += 1
            self._busy[rank] += not reading.is_held_up
            if collectives != self._collectives.get(rank):
                self._collectives[rank] = collectives
                self._has_advanced.add(rank)
        return pace

    def _begin_part(self, part: int) -> Pace | None:
        # Skip a rank that made no collectives: it never waits, and yet holds nobody up.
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
