"""Checks on commits, so that training never goes on silently after its snapshots have stopped."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.errors import SnapshotsStopped, last_line
from elastic_agent.runtime.store_collectives import StoreCollectives

RULE = "Call commit() at every step, on every rank, with the same step."
OVERDUE_AFTER = 60.0  # seconds
MOST_REFUSALS = 10  # in a row


class Lockstep:
    """Detects ranks that commit different steps, and would otherwise wait for each other forever.

    The first rank to take its Nth snapshot, or to end after N - 1, puts its step into the store,
    and the others compare theirs with it. That costs one request, and waits for no rank. Call the
    methods from the thread that has the `StoreCollectives` at the time.
    """

    def __init__(self, collectives: StoreCollectives) -> None:
        self._collectives, self._rank = collectives, collectives.rank

    def check_snapshot(self, number: int, step: int) -> bool:
        """Raise if another rank does not take this snapshot. Return whether this rank is first."""
        rank, its_step, has_ended = self._first(number, step, has_ended=False)
        if has_ended:
            raise ValueError(
                f"rank {self._rank} has committed step {step}, and rank {rank} has ended at step "
                f"{its_step}. {RULE}"
            )
        if its_step != step:
            raise ValueError(
                f"rank {self._rank} has committed step {step} where rank {rank} has committed "
                f"step {its_step}. {RULE}"
            )
        return bool(rank == self._rank)

    def forget(self, number: int) -> None:
        """Delete a snapshot's key. Call this on one rank, once the snapshot is complete."""
        self._collectives.delete(f"snapshot/{number}")

    def check_end(self, snapshots: int, step: int, *, saves: bool, may_raise: bool) -> None:
        """Call this after the last commit, with the number of snapshots that this rank has taken.

        Raises if another rank waits for a further snapshot. Warns if the ranks end at different
        steps, as the last checkpoint is then of an earlier step.
        """
        with contextlib.suppress(dist.DistError):  # The store has gone with the rank that ended.
            rank, its_step, has_ended = self._first(snapshots + 1, step, has_ended=True)
            text = (
                f"rank {self._rank} has ended at step {step}, and rank {rank} has committed step "
                f"{its_step}"
            )
            if may_raise and not has_ended:
                raise ValueError(f"{text}. {RULE}")
            if saves and its_step != step:
                notice(f"warning: {text}, so the last checkpoint is of an earlier step. {RULE}")

    def _first(self, number: int, step: int, *, has_ended: bool) -> list[Any]:
        """Return the rank, the step and `has_ended` of the first rank to come to this snapshot."""
        own = [self._rank, step, has_ended]
        return list(self._collectives.put_if_new(f"snapshot/{number}", own))


class SnapshotWatchdog:
    """Any thread notes what stops the snapshots, and the training thread's `check` reports it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failure: BaseException | None = None
        self._fatal: tuple[float, str] | None = None  # from what time `check` raises, and why
        self._under_way: tuple[float, int] | None = None  # since when, and the snapshot's step
        self._has_warned = False

    @contextlib.contextmanager
    def fatal_errors(self) -> Iterator[None]:
        """Make an error in this block final: other ranks wait for a snapshot that never comes."""
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise

    def note_under_way(self, step: int) -> None:
        self._under_way = self._clock(), step

    def note_complete(self) -> None:
        self._under_way = None

    def note_lost_group(self, step: int) -> None:
        self._fatal = self._fatal or (
            self._clock(),
            f"the process group was destroyed by step {step}, during a snapshot, so that "
            "snapshot cannot be trusted. Keep the default group until the State is closed.",
        )

    def note_nccl_failure(self, step: int) -> None:
        """Raise only after a delay: the agent or torch should end the round, and blames better."""
        self._fatal = self._fatal or (
            self._clock() + OVERDUE_AFTER,
            f"NCCL had failed by step {step}, so no later state can be trusted. Let the worker "
            "exit after a failed collective.",
        )

    def check(self) -> None:
        if self._failure:
            raise SnapshotsStopped(
                f"a snapshot has failed ({last_line(self._failure)}), and the script has "
                "continued. No later snapshot can be taken. Do not catch the errors of commit()."
            ) from self._failure
        if self._fatal and self._clock() >= self._fatal[0]:
            raise SnapshotsStopped(self._fatal[1])
        under_way = self._under_way
        if under_way and not self._has_warned and self._clock() - under_way[0] > OVERDUE_AFTER:
            self._has_warned = True
            notice(
                f"warning: the snapshot of step {under_way[1]} is not complete after "
                f"{OVERDUE_AFTER:g} s, and until then no other is taken or saved. It waits for "
                f"another rank's commit, or for its copy on another node. {RULE}"
            )


class RefusalCounter:
    """Counts refused commits in a row, to stop a script that keeps catching their errors."""

    def __init__(self) -> None:
        self._count = 0

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._count += 1
            if self._count < MOST_REFUSALS:
                raise
            raise SnapshotsStopped(
                f"{self._count} commits in a row were refused, and the script has caught the "
                f"errors: {last_line(error)}"
            ) from None
        self._count = 0
