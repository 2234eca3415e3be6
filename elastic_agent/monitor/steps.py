"""Pure: how long a script's usual step takes."""

from collections import deque
from itertools import accumulate
from statistics import median_low

_KEPT = 64  # measurements
# This many of the longest gaps between collectives are taken for a compile or an evaluation.
_OUTLIERS = 2


class StepMeter:
    """Times the steps of one round, or the gaps between collectives if the steps are unknown."""

    def __init__(self) -> None:
        self._steps, self._gaps = deque[float](maxlen=_KEPT), deque[float](maxlen=_KEPT)
        self._step = self._collectives = 0
        self._step_at = self._collective_at = 0.0

    def add(self, step: int, collectives: int, now: float) -> None:
        """`step` is 0 if it is unknown. The first step, with its start-up, is not timed."""
        if step != self._step:
            if 0 < self._step < step:
                self._steps.append((now - self._step_at) / (step - self._step))
            self._step, self._step_at = step, now
        if collectives != self._collectives:
            if self._collectives:
                self._gaps.append(now - self._collective_at)
            self._collectives, self._collective_at = collectives, now

    @property
    def usual(self) -> float:
        """The usual step in seconds, or 0 if that is not known yet."""
        if self._steps:
            return median_low(self._steps)
        # A step may have many collectives in quick succession, so weigh each gap by its length.
        gaps = sorted(self._gaps)[:-_OUTLIERS]
        half = sum(gaps) / 2
        totals = zip(gaps, accumulate(gaps), strict=True)
        return next((gap for gap, total in totals if total >= half), 0.0)
