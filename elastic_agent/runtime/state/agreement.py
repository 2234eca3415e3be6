"""Follows each of a rank's snapshots in a side thread, until all ranks agree that it is complete.

A snapshot is *sealed* once it is whole on this rank. Once all ranks have sealed it, it survives the
loss of any workers. It is *complete* once every rank's part has a copy on another node too. Until
then the previous complete snapshot is kept, so there is always a step that all ranks can restore.

With two buffers, the next snapshot waits until this one is complete. With three, snapshots go on
during a slow transfer, and those that are taken meanwhile are never sent.

A restored snapshot need not be complete, so it is sent like any other, and the same rule applies.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch.distributed as dist

from elastic_agent.runtime.errors import Cancelled
from elastic_agent.runtime.snapshot_server.client import Attachment
from elastic_agent.runtime.snapshots.buffer import step_of
from elastic_agent.runtime.state.guards import RULE, Lockstep, SnapshotWatchdog
from elastic_agent.runtime.state.placement import pair_by_content
from elastic_agent.runtime.state.schedule import Plan, Schedule
from elastic_agent.runtime.state.sources import Restored
from elastic_agent.runtime.state.step_check.checker import StepChecker
from elastic_agent.runtime.state.step_check.replicas import Vote
from elastic_agent.runtime.state.transfers import wait_for_transfers
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import done, in_thread


class Taken(NamedTuple):
    """A snapshot that this rank has taken or restored."""

    version: str
    number: int | None  # among this rank's snapshots; None for the one that was restored
    size: int
    is_urgent: bool  # On all ranks, the snapshot is sent before the next one is taken.
    is_on_trial: bool = False  # The step is not saved, and does not replace the restored one.
    has_a_third_buffer: bool = False
    replicated: Mapping[str, list[str]] = {}  # the tensors to compare, by group of ranks
    cost: Callable[[], float] | None = None  # the seconds that it has taken from training so far


class Agreement:
    """`follow` runs in a side thread, for one snapshot at a time."""

    def __init__(
        self,
        attachment: Attachment,
        collectives: StoreCollectives,
        restored: Restored,
        schedule: Schedule,
        steps: StepChecker,
        watchdog: SnapshotWatchdog,
        *,
        last_commit: Callable[[], int],
        on_loss: Callable[[int], None],
    ) -> None:
        """Every rank's `on_loss` gets the step of a snapshot that some rank has had to discard."""
        self._attachment, self._server = attachment, attachment.snapshot_server
        self._collectives, self._schedule, self._steps = collectives, schedule, steps
        self._watchdog, self._last_commit, self._on_loss = watchdog, last_commit, on_loss
        self._complete, self._saved = restored.kept, restored.saved
        self._sending: str | None = None
        self.transfer = done()  # the transfer that continues beside later snapshots
        self.has_a_third_buffer = False
        self.lockstep = Lockstep(collectives)
        self._for_transfers: StoreCollectives | None = None
        # Each lock is held while a side thread uses the store.
        self._store_lock, self._transfer_lock = threading.Lock(), threading.Lock()
        self._is_cancelled = self._is_paired = False
        # After a restart the saver loads late, as its imports would slow the first snapshot.
        self._load_saver = cache(partial(self._server.load_saver, False))

    @property
    def kept_versions(self) -> tuple[str | None, str | None]:
        """The snapshots that must not be overwritten."""
        return self._sending, self._complete  # Read in this order, as a transfer may just end.

    def follow(self, taken: Taken, *, is_sealed: bool = True) -> None:
        """Agree with all ranks on sending a snapshot, on saving it, and on the next one.

        If any rank has had to discard its part, the snapshot is lost, and the next is due at once.
        """
        step = step_of(taken.version)
        is_first = taken.number is not None and self._check_lockstep(taken.number, step)
        replicas = self._digests_of_replicas(taken) if is_sealed else {}
        wants_save = self._schedule.is_save_due(step, after=self._saved) and not taken.is_on_trial
        is_saving = wants_save and not self._schedule.is_every_commit and self._server.is_saving()
        is_sending = not taken.is_urgent and not self.transfer.done()
        if not is_sending:
            self.transfer.result()  # Wait for the last transfer, or raise its error.
        with self._store_lock, contextlib.suppress(Cancelled):
            vote = Vote(self._collectives, f"replicas/{step}", replicas)
            flags = not is_sealed, vote.differs, is_sending, not taken.has_a_third_buffer
            is_lost, differs, is_sending, must_wait, is_saving = self._meet(step, *flags, is_saving)
            discard = partial(self._server.discard, taken.version)
            if is_lost:
                vote.forget()
                self._on_loss(step)
            elif not self._steps.accepts_replicas(step, vote, any_differs=differs, discard=discard):
                return
            transfer_seconds = 0.0
            if not (is_lost or is_sending):
                transfer_seconds = self._send(taken, waits=must_wait or taken.is_urgent)
            if is_first and taken.number:
                self.lockstep.forget(taken.number)
                self._watchdog.note_complete()
            if wants_save and not (is_lost or is_saving):
                self._saved = step
                self._server.save(taken.version)
            self._plan_the_next(step, taken.cost, is_lost=is_lost)
        if taken.number:
            self._load_saver()
            if not self.has_a_third_buffer and self._schedule.is_delayed_by(transfer_seconds):
                self.has_a_third_buffer = self._server.reserve_third_buffer(taken.size)

    def cancel(self) -> None:
        """Give up what is under way, on all ranks alike. Any thread may call this."""
        self._is_cancelled = True
        for collectives in filter(None, (self._collectives, self._for_transfers)):
            collectives.cancel()

    def wait_to_leave_the_store(self, timeout: float | None) -> bool:
        """After `cancel`: keep the side threads out of torch. Return whether they left in time."""
        locks = self._store_lock, self._transfer_lock
        return all(lock.acquire(timeout=-1 if timeout is None else timeout) for lock in locks)

    def _check_lockstep(self, number: int, step: int) -> bool:
        """Return whether this rank is the first to take the snapshot, and so reports on it."""
        if not self._store_lock.acquire(blocking=False):  # The worker is exiting.
            return False
        try:
            is_first = self.lockstep.check_snapshot(number, step)
        finally:
            self._store_lock.release()
        if is_first:
            self._watchdog.note_under_way(step)
        return is_first

    def _digests_of_replicas(self, taken: Taken) -> dict[str, list[str]]:
        if not taken.replicated:
            return {}
        wanted = [name for names in taken.replicated.values() for name in names]
        digests = self._server.digests(taken.version, wanted, taken.is_urgent)
        return {group: [digests[n] for n in names] for group, names in taken.replicated.items()}

    def _meet(self, step: int, *flags: bool) -> list[bool]:
        """Wait until every rank has taken the snapshot. Return whether any has set each flag."""
        try:
            return list(map(bool, self._collectives.maximum(f"step/{step}", list(map(int, flags)))))
        except dist.DistStoreError as error:
            if (now_at := self._last_commit()) == step:
                raise
            # Keep the error's type and text, which tell the agent that this rank was only waiting.
            raise dist.DistStoreError(
                f"{error}. Rank {self._collectives.rank} is at step {now_at}, and another rank "
                f"has not committed step {step}. {RULE}"
            ) from None

    def _send(self, taken: Taken, *, waits: bool) -> float:
        """Send the snapshot to another node. Return the seconds for which this has waited."""
        began, self._sending = time.monotonic(), taken.version
        if waits:
            self._complete_through(self._collectives, taken)
        else:
            self.transfer = in_thread(partial(self._complete_in_the_background, taken))
        return time.monotonic() - began

    def _complete_in_the_background(self, taken: Taken) -> None:
        with self._transfer_lock, contextlib.suppress(Cancelled):
            if self._for_transfers is None:
                self._for_transfers = self._collectives.clone()
                self._for_transfers.timeout = self._collectives.timeout
            if not self._is_cancelled:
                self._complete_through(self._for_transfers, taken)

    def _complete_through(self, collectives: StoreCollectives, taken: Taken) -> None:
        try:
            # Before the first step, replicas may still differ.
            if (step := step_of(taken.version)) and not self._is_paired:
                pair_by_content(self._attachment, collectives, taken.version)
                self._is_paired = True
            send = partial(self._server.send_copy, taken.version, self._complete, taken.is_urgent)
            wait_for_transfers(
                collectives,
                f"sent/{step}",
                in_thread(send),
                self._server.transferred,
                holds_up_training=taken.is_urgent,
            )
            if not taken.is_on_trial:
                self._complete = taken.version
        finally:
            self._sending = None

    def _plan_the_next(self, step: int, cost: Callable[[], float] | None, *, is_lost: bool) -> None:
        if self._schedule.is_every_commit:
            return
        plan, proposal = None, self._schedule.propose(cost() if cost else None, at_once=is_lost)
        try:
            plan = Plan(*self._collectives.maximum(f"plan/{step}", proposal))
        finally:
            self._schedule.agree(plan)
