"""Chooses the commits that take a snapshot, so that all ranks choose the same ones.

Once a buffer is free again, every rank proposes a `Plan` of two future commits, and the maximum of
the proposals is the agreed plan. A rank that reaches its own proposal before it knows that plan
waits there. So no rank can pass a planned commit, and none ever waits for a transfer.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_NEVER = 2**62
# The interval between snapshots grows by at most this factor, as a short one measures pace badly.
_TRUST = 8
# The share of the time that snapshots take, unless faults are frequent enough to pay for more.
USUAL_SHARE = 0.002


class Faults(NamedTuple):
    """The job's history, as of the start of this round."""

    number: int = 0
    seconds: float = 0.0  # of training


class Plan(NamedTuple):
    """Two commit numbers, counted from the restore."""

    free: int  # From this commit on, every rank has a buffer free.
    due: int  # From this commit on, a snapshot keeps within the overhead.


class Schedule:
    def __init__(
        self,
        step: int,
        *,
        overhead: float | None,
        save_every: int | None,
        only_to_save: bool,
        quiet_until: int = 0,
        faults: Faults,
        shortest_interval: Callable[[], float] = float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Up to the step `quiet_until`, only a save or `overhead=None` makes a snapshot due."""
        self._overhead, self._save_every = overhead, save_every
        self._only_to_save, self._clock = only_to_save, clock
        self._quiet_until, self._shortest_interval = quiet_until, shortest_interval
        self._faults, self._began = faults, clock()
        self._changed = threading.Condition()
        self._commits, self._step = 0, step
        self._taken = 0, step, clock()  # the last snapshot's commit, step and time
        self._pace = 0, math.inf  # the commits between the last two snapshots, and their seconds
        self._costs: deque[float] = deque(maxlen=3)
        self._proposal: Plan | None = None
        self._plan: Plan | None = Plan(1, _NEVER)

    @property
    def is_every_commit(self) -> bool:
        return self._overhead is None

    @property
    def is_past_a_save(self) -> bool:
        """Whether a step that is to be saved has been reached since the last snapshot."""
        return self.is_save_due(self._step, after=self._taken[1])

    def is_save_due(self, step: int, *, after: int) -> bool:
        every = self._save_every
        return every is not None and step // every > after // every

    @property
    def seconds_a_commit(self) -> float:
        commits, seconds = self._pace
        return seconds / commits if commits else math.inf

    def is_due(self, step: int) -> bool:
        """Return whether this commit takes a snapshot. Call it at every commit."""
        with self._changed:
            self._commits += 1
            stride, self._step = step - self._step, step
            if self._overhead is None:
                return not self._only_to_save or self.is_past_a_save
            self._changed.wait_for(lambda: not (self._proposal and self._allows(self._proposal)))
            if not (self._plan and self._allows(self._plan)):
                return False
            if self.is_past_a_save:
                return True
            if step <= self._quiet_until:
                return False
            if not self._save_every:
                return True
            # A snapshot just before a save would still be under way then, and make the save late.
            under_way = self._plan.free - self._taken[0]
            return -step % self._save_every > 2 * under_way * stride

    def taken(self) -> None:
        """Record that this commit takes a snapshot. No other is due until `agree`."""
        with self._changed:
            commit, _, then = self._taken
            self._taken = self._commits, self._step, (now := self._clock())
            self._pace = self._commits - commit, now - then
            self._plan = None

    def propose(self, cost: float | None, *, at_once: bool = False) -> Plan:
        """Call this once a buffer is free, with the seconds that the snapshot took from training.

        `cost` is None for a snapshot that was restored rather than taken. The next one is then due
        at once, so that a job that fails again and again still makes progress.
        """
        with self._changed:
            commits = 0.0
            if cost is not None:
                self._costs.append(cost)
                # A round's first costs are inflated by everything else that is starting. So no
                # interval is longer than the round so far, and a truer cost is soon known.
                seconds = self._seconds_between(longest=self._clock() - self._began)
                wanted = seconds / max(self.seconds_a_commit, 1e-9)
                commits = 0 if at_once else min(wanted, _TRUST * self._pace[0])
            due = _NEVER if self._only_to_save else self._taken[0] + math.ceil(commits)
            self._proposal = Plan(self._commits + 1, max(self._commits + 1, due))
            return self._proposal

    def agree(self, plan: Plan | None) -> None:
        """Always call this after `propose`. With no plan, no snapshot is ever due again."""
        with self._changed:
            self._proposal, self._plan = None, plan
            self._changed.notify_all()

    def is_delayed_by(self, seconds: float) -> bool:
        """Whether a transfer that takes this long keeps snapshots from being taken when due."""
        if self._only_to_save or not self._costs:
            return False
        return seconds > max(self._seconds_between(), self.seconds_a_commit)

    def _seconds_between(self, longest: float = math.inf) -> float:
        """Return the interval between snapshots, within the usual share and `overhead`.

        By Young's formula, the least time is lost to snapshots and faults together if the interval
        is the square root of twice a snapshot's cost times the time between faults.
        """
        assert self._overhead
        # Neither a pause of the process nor the first use of each buffer may delay later snapshots.
        cost = min(self._costs)
        seconds = min(longest, cost / USUAL_SHARE)
        if self._faults.number:
            trained = self._faults.seconds + self._clock() - self._began
            seconds = min(seconds, math.sqrt(2 * cost * trained / self._faults.number))
        return max(seconds, cost / self._overhead, self._shortest_interval())

    def _allows(self, plan: Plan) -> bool:
        return self._commits >= (plan.free if self.is_past_a_save else plan.due)
