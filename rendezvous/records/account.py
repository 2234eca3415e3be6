"""The account of a run's time."""

from typing import Literal

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel, Record

# The classes of the account of a run's time. `core.account` says what each holds.
TimeClass = Literal["training", "starting", "unnoticed", "stopping", "waiting", "down", "redone"]


class Work(FrozenModel):
    """What one seat's workers have done in a round. Times are in seconds since the round began."""

    began: float | None = None  # when training began
    redone_until: float = 0.0  # when the workers last came to a step that an earlier round had done
    halted: float | None = None  # their last progress, if that is unusually long ago or the end
    furthest_step: Count = 0  # of this round and the earlier ones


class Span(FrozenModel):
    """A stretch of the wall clock that is all in one class."""

    kind: TimeClass
    round: Count  # the round that trained, or whose end has cost this time; 0 is the launch
    start: float
    end: float


class Account(FrozenModel):
    """Where a run's time has gone. Moments are on the arbiters' wall clocks.

    `seconds` always adds up to the time from `launched` to `until`. Later time is settled once it
    is known which class it belongs to.
    """

    launched: float
    until: float
    seconds: dict[TimeClass, float] = Field(default_factory=dict)
    round_began: float | None = None  # None between rounds
    trained_until: float | None = None  # an upper bound, set when a fault or a stall is noticed
    stop_ordered: float | None = None
    down_since: float | None = None  # set if the run had no agent when it ended
    furthest_step: Count = 0  # of the rounds that have ended; 0 if the steps are not known

    @property
    def elapsed(self) -> float:
        return sum(self.seconds.values())

    @property
    def lost(self) -> float:
        return sum(seconds for kind, seconds in self.seconds.items() if kind != "training")


class LastSeen(Record):
    """When the run last had an arbiter. If all agents are killed, nothing else records the time."""

    time: float
