"""Pauses in training, and what a job has learned from them. See `core.pauses`."""

from typing import Literal

from pydantic import Field

from rendezvous.records.base import Count, FrozenModel

# What a rank does in a pause. It is "waiting" for its peers, or "idle" anywhere else.
Sign = Literal["stopped", "keeper stopped", "gpu stuck", "waiting", "idle"]
# Why a pause is taken for a hang. All but "idle" count as clear evidence.
Evidence = Literal["stopped", "gpu", "collective", "idle"]


class GroupPosition(FrozenModel):
    """How far some ranks of one process group have come."""

    size: Count  # of the group
    ranks: Count = 1  # that this position covers
    entered: int  # the fewest collectives that one of those ranks has entered
    unfinished: int | None = None  # the number of the oldest collective that one has not finished


class Pause(FrozenModel):
    """One seat's ranks make no progress. A *place* is the digest of a main thread's stack."""

    seconds: float = 0.0  # `signs` have held, with no work being done, for at least this long
    signs: dict[Count, Sign] = Field(default_factory=dict)  # of the ranks that have not exited
    places: tuple[str, ...] = ()  # of the idle ranks, or of all ranks if none is idle
    groups: dict[str, GroupPosition] = Field(default_factory=dict)  # by name
    step: Count = 0  # 0 if the script's steps are unknown
    collectives: Count = 0  # in this round
    has_stepped: bool = False  # the round is past its first step
    is_restart_cheap: bool = False  # a recent snapshot holds the state


class PastPause(FrozenModel):
    """A pause that one seat has come through. The times are seconds since the round began."""

    start: float
    end: float
    kind: Literal["collective", "idle", "waiting"]  # "collective" if all ranks were inside one
    places: tuple[str, ...] = ()


class Guess(FrozenModel):
    """A pause for which a round was ended early."""

    round: Count
    evidence: Evidence
    places: tuple[str, ...] = ()
    step: Count = 0
    collectives: Count = 0
    node: str = ""  # that was blamed for it
    repeated_in: Count = 0  # the round that has paused at the same place, and was left alone


class Rhythm(FrozenModel):
    """What a job has learned about its own pauses, in all rounds. Times are in seconds."""

    usual_step: float = 0.0  # stays 0 while steps are too short to affect a limit
    longest_collective: float = 0.0  # for which all ranks were inside a collective together
    longest_idle: float = 0.0  # for which no rank worked, apart from the pauses in `guesses`
    guesses: tuple[Guess, ...] = ()
    never_guesses: bool = False  # the policy fails the job for a hang, which no guess may cause
