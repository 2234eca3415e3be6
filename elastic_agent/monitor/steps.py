"""Pure: how long a script's usual step takes."""

from collections import deque
from statistics import median_low

_KEPT = 64  # measurements
# Collectives that follow each other more closely than this many seconds count as one burst.
_SHORTEST_GAP = 1.0


class StepMeter:
    """Times the steps of one round, or the gaps between collectives if the steps are unknown."""

    def __init__(self) -> None:
        self._steps, self._gaps = deque[float](maxlen=_KEPT), deque[float](maxlen=_KEPT)
        self._step = self._collectives = 0
        self._step_at = self._gap_began = 0.0

    def add(self, step: int, collectives: int, now: float) -> None:
        """`step` is 0 if it is unknown. The first step, with its start-up, is not timed.

        `collectives` includes heartbeats, which a script may send at any pace.
        """
        if step != self._step:
            if 0 < self._step < step:
                self._steps.append((now - self._step_at) / (step - self._step))
            self._step, self._step_at = step, now
        if not self._collectives:
            self._gap_began = now
        elif collectives != self._collectives and now - self._gap_began >= _SHORTEST_GAP:
            self._gaps.append(now - self._gap_began)
            self._gap_began = now
        self._collectives = collectives

    @property
    def usual(self) -> float:
        """The usual step in seconds, or 0 if that is not known yet."""
        if self._steps:
            return median_low(self._steps)
        # A step has one long gap and a burst. The longest quarter may be compiles and evaluations.
        usual_gaps = sorted(self._gaps)[: len(self._gaps) * 3 // 4]
        return max(usual_gaps, default=0.0)
