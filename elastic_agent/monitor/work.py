"""Pure: when a round's workers began to train, got past repeated steps, and halted."""

from collections.abc import Sequence
from itertools import pairwise

from elastic_agent.monitor.readings import Reading
from rendezvous.core.hangs import STALLED_AFTER
from rendezvous.records.account import Work

# A script makes a few collectives during start-up, such as a barrier before it loads a checkpoint.
# So training counts as begun after the last unusual pause among this many first advances.
EARLY_ADVANCES = 8
# For the restart policy, workers with no more advances than this have not trained at all.
STARTING_ADVANCES = 4
# A pause is unusual if it exceeds both this multiple of the mean pause and this many seconds.
UNUSUAL_RATIO = 2
SHORTEST_UNUSUAL = 2.0


class WorkLog:
    """Follows one round. Times are seconds since it began. An advance is a poll that saw progress.

    A blind probe counts as progress, as it does in hang detection.
    """

    def __init__(self, furthest_step: int = 0, *, expects_progress: bool = False) -> None:
        """`expects_progress` says that this script has shown progress in an earlier round."""
        self._furthest_step, self._expects_progress = furthest_step, expects_progress
        self._age = self._redone_until = 0.0
        self._position: int | None = None
        self._step = self._advances = 0
        self._early: list[float] = []
        self._last_advance = self._last_steady_advance = 0.0
        self._usual_when_steady = SHORTEST_UNUSUAL  # `_longest_usual` at the last steady advance
        self._has_joined = self._has_probes = self._has_caught_up = False
        self._imports_ended: float | None = None
        self._busy = 0.0  # seconds in which the workers were neither starting nor exiting
        self._busy_at_first = self._busy_at_last = 0.0  # `_busy` at the first and last advance

    @property
    def seconds(self) -> float:
        """How long the workers have trained. A script without torch counts its busy time."""
        if not self._has_joined:
            return round(self._busy, 3)
        has_trained = self._advances > STARTING_ADVANCES
        return round(self._busy_at_last - self._busy_at_first, 3) if has_trained else 0.0

    @property
    def work(self) -> Work:
        pause = self._age - self._last_steady_advance
        is_halted = self._advances and pause > self._usual_when_steady
        return Work(
            began=self._began,
            redone_until=self._redone_until,
            halted=self._last_steady_advance if is_halted else None,
            # A script may go on with a second loop, which counts its steps from 0.
            furthest_step=self._step if self._has_caught_up else self._furthest_step,
        )

    @property
    def finished(self) -> Work:
        """The `work` of workers that exited 0. With next to no progress, no halt is reported."""
        has_trained = self._advances > EARLY_ADVANCES
        return self.work.replace(halted=self._last_advance if has_trained else None)

    def add(self, readings: Sequence[Reading], step: int, age: float) -> None:
        elapsed, self._age = age - self._age, round(age, 3)
        self._has_probes |= bool(readings)
        self._has_joined |= any(reading.has_joined for reading in readings)
        self._note_states(readings, elapsed)
        # The position drops when a group is destroyed, and starts above 0 in a surviving worker.
        position = sum(reading.beats + reading.collectives for reading in readings)
        has_advanced = self._position is not None and position > self._position
        if has_advanced or any(reading.blind for reading in readings):
            self._note_advance()
        self._position = position
        if step and step != self._step:
            self._step = step
            self._has_caught_up |= step > self._furthest_step
            self._redone_until = self._redone_until if self._has_caught_up else self._age

    def _note_advance(self) -> None:
        # A single advance after a long pause is not training: a collective that times out causes
        # one.
        is_steady = not self._advances or self._age - self._last_advance <= self._longest_usual
        self._busy_at_first = self._busy_at_first if self._advances else self._busy
        self._busy_at_last = self._busy
        if self._advances < EARLY_ADVANCES:
            self._early.append(self._age)
        self._advances, self._last_advance = self._advances + 1, self._age
        if is_steady:
            self._last_steady_advance, self._usual_when_steady = self._age, self._longest_usual

    def _note_states(self, readings: Sequence[Reading], elapsed: float) -> None:
        is_starting = any(reading.is_starting for reading in readings)
        has_ended = bool(readings) and all(reading.state == "ended" for reading in readings)
        if not (is_starting or has_ended or any(reading.lingers for reading in readings)):
            self._busy += elapsed
        # A script that has imported torch and will never join looks like one that is still
        # starting.
        if is_starting and self._age < STALLED_AFTER:
            self._imports_ended = None
        elif self._imports_ended is None and not has_ended:
            self._imports_ended = 0.0 if is_starting else self._age

    @property
    def _longest_usual(self) -> float:
        """The longest usual pause. The mean leaves out start-up, once there are later advances."""
        if self._advances < 2:
            return SHORTEST_UNUSUAL
        first = EARLY_ADVANCES - 1 if self._advances > EARLY_ADVANCES else 0
        mean = (self._last_advance - self._early[first]) / (self._advances - 1 - first)
        return max(SHORTEST_UNUSUAL, UNUSUAL_RATIO * mean)

    @property
    def _began(self) -> float | None:
        if not self._early:
            is_awaited = self._has_joined or (self._expects_progress and self._has_probes)
            return None if is_awaited else self._imports_ended
        after_pauses = (
            later
            for earlier, later in pairwise(self._early)
            if later - earlier > self._longest_usual and later <= self._last_steady_advance
        )
        return max(after_pauses, default=self._early[0])
