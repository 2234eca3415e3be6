"""One agent's record of the snapshots and checkpoints, and whether snapshots have stopped.

Pauses are measured on a monotonic clock. The wall clock is only for people to read.
"""

import time

from rendezvous.records.state import BufferSizes, StateProgress, TimedStep
from rendezvous.util.text import duration

# Snapshots count as stalled after this many times the longest pause so far, but no sooner than the
# two limits below.
STALL_FACTOR = 10
STALL_WITH_COMMITS = 60.0
STALL_WITHOUT_COMMITS = 600.0  # The script may only be evaluating.
MOST_LISTED = 2000  # checkpoints


class StateLog:
    def __init__(self) -> None:
        self.progress = StateProgress()
        self.state_number = 1  # A script may have one `State` after another.
        self.has_unfinished_save = False
        self._round = 0
        self._longest_pause = 0.0
        self._snapshot_at: float | None = None  # in this round, of this `State`
        self._collectives = 0
        self._kept: dict[str, list[int]] = {}  # the checkpoints' steps, by who saves them

    def begin_round(self, round_: int) -> None:
        self._round, self._snapshot_at, self.has_unfinished_save = round_, None, False
        self.progress = self.progress.replace(first_step=None, stall="", kept=None)

    def begin_state(self, number: int) -> None:
        if number != self.state_number:
            self.state_number, self._snapshot_at, self._kept = number, None, {}
            self.progress = self.progress.replace(has_folder=False, stall="")

    def note_folder(self, saved: int) -> None:
        """`saved` is the latest step that the restore has found on the disk."""
        known = self.progress.checkpoint
        saved_at = known.time if known and known.step == saved else None
        checkpoint = TimedStep(step=saved, time=saved_at, seen_in=(self._round, self.state_number))
        self.progress = self.progress.replace(has_folder=True, checkpoint=checkpoint)

    def note_kept(self, saver: str, steps: list[int]) -> None:
        self._kept[saver] = steps
        kept = sorted({step for listed in self._kept.values() for step in listed})
        self.progress = self.progress.replace(kept=tuple(kept[-MOST_LISTED:]))

    def note_snapshot(self, step: int, now: float) -> None:
        if self._snapshot_at is not None:
            self._longest_pause = max(self._longest_pause, now - self._snapshot_at)
        self._snapshot_at, first = now, self.progress.first_step
        self.progress = self.progress.replace(
            first_step=step if first is None else first,
            snapshot=self._timed(step, self._round),
            stall="",
        )

    def note_buffer_sizes(self, sizes: BufferSizes) -> None:
        self.progress = self.progress.replace(buffer_sizes=sizes)

    def note_checkpoint(self, step: int, seconds: float, round_: int = 0) -> None:
        """Pass the job's last round as `round_` if this agent may have had no seat in it."""
        self.has_unfinished_save = False
        self.progress = self.progress.replace(
            checkpoint=self._timed(step, max(round_, self._round)),
            save_seconds=max(self.progress.save_seconds, round(seconds, 1)),
        )

    def check_for_stall(self, committed: int, collectives: int, now: float) -> None:
        is_training, self._collectives = collectives > self._collectives, collectives
        snapshot = self.progress.snapshot
        if self._snapshot_at is None or snapshot is None or self.progress.stall:
            return
        pause, has_committed = now - self._snapshot_at, committed > snapshot.step
        least = STALL_WITH_COMMITS if has_committed else STALL_WITHOUT_COMMITS
        if not is_training or pause < max(least, STALL_FACTOR * self._longest_pause):
            return
        why = "The script has not committed a step since. Call state.commit() at every step"
        if has_committed:
            why = (
                f"The script's last commit is step {committed}. If that rises, a snapshot or its "
                "copy to another node is stuck. If not, call state.commit() at every step"
            )
        stall = (
            f"SNAPSHOTS HAVE STOPPED: the job has trained for {duration(round(pause))} since the "
            f"last one, of step {snapshot.step}, and a fault would lose that work. {why}."
        )
        self.progress = self.progress.replace(stall=stall)

    def _timed(self, step: int, round_: int) -> TimedStep:
        return TimedStep(step=step, time=time.time(), seen_in=(round_, self.state_number))
