"""Keeps the time inside the hooks on modules under 0.1% of the training's."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

_SHARE = 0.0007  # The rest is a margin, and for the hook on optimizers.
_DEFAULT_OVERHEAD = 0.02
# So many snapshots of a round are always observed. That costs some tens of milliseconds in all.
_FREE_SNAPSHOTS = 64


class HookBudget:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began, self._snapshots = clock, clock(), 0
        self._costs: deque[float] = deque(maxlen=7)
        self._cost = 0.0  # the median, which another thread may read

    @property
    def least_cost_of_a_snapshot(self) -> float:
        """Snapshots that count as this costly are, by default, rare enough to be all observed."""
        return 1.2 * self._cost * _DEFAULT_OVERHEAD / _SHARE

    def note_observation(self, seconds: float) -> None:
        self._costs.append(seconds)
        self._cost = statistics.median_low(self._costs)

    def allows_observation(self) -> bool:
        """Call this at every snapshot.

        If not all can be observed, every second or fourth is, and so on. So ranks whose hooks take
        about as long choose the same ones.
        """
        self._snapshots += 1
        allowed = _SHARE * (self._clock() - self._began) / self._snapshots
        if self._snapshots <= _FREE_SNAPSHOTS or self._cost <= allowed:
            return True
        every: int = 2 ** math.ceil(math.log2(self._cost / allowed))
        return self._snapshots % every == 0
