"""Finds ranks that do not commit alike, which would otherwise wait for each other for good.

The first rank to take its Nth snapshot, or to end after N - 1, puts its step into the store. Each
other rank compares its own with that. This costs one request, and waits for no rank.
"""

import contextlib

import torch.distributed as dist

from elastic_agent.runtime.notice import notice
from elastic_agent.runtime.store_collectives import StoreCollectives

RULE = "Call commit() at every step, on every rank, with the same step."


class Lockstep:
    """Use it from the thread that has the `StoreCollectives` at the time."""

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
        return rank == self._rank

    def forget(self, number: int) -> None:
        """Call this on one rank, once that snapshot is complete."""
        self._collectives.delete(f"snapshot/{number}")

    def check_end(self, snapshots: int, step: int, *, saves: bool, may_raise: bool) -> None:
        """Call this after the last commit, with the number of snapshots that this rank has taken.

        It raises if another rank waits for one more, and warns if the last save must fall short.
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

    def _first(self, number: int, step: int, *, has_ended: bool) -> tuple[int, int, bool]:
        rank, step, has_ended = self._collectives.put_if_new(
            f"snapshot/{number}", [self._rank, step, has_ended]
        )
        return rank, step, has_ended
