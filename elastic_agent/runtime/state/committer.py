"""Takes a rank's snapshots, and follows each until it is complete.

A snapshot is *sealed* once it is whole on this rank. It is *complete* once every rank has it, with
a copy on another node. A side thread sees to that while training goes on. Until then the previous
snapshot is kept, so there is always a step that all ranks can restore.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints.tensors import as_tensor
from elastic_agent.runtime.errors import Cancelled
from elastic_agent.runtime.run import round_number
from elastic_agent.runtime.snapshot_server.client import AgentAttachment, Attachment
from elastic_agent.runtime.snapshots.buffer import Buffer, Label, Layout, step_of, version_of
from elastic_agent.runtime.snapshots.buffers import free_of
from elastic_agent.runtime.state.devices import PinnedMemory, has_nccl_failed
from elastic_agent.runtime.state.guards import RULE, Lockstep, SnapshotWatchdog
from elastic_agent.runtime.state.packing import Packed, Packer
from elastic_agent.runtime.state.pending_snapshot import PendingSnapshot
from elastic_agent.runtime.state.planned_stop import PlannedStop
from elastic_agent.runtime.state.resume_check.checker import ResumeChecker
from elastic_agent.runtime.state.schedule import Plan, Schedule
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.state.sources import Restored, read_own
from elastic_agent.runtime.state.step_check.checker import Inspection, StepChecker
from elastic_agent.runtime.state.step_check.replicas import Digests, Vote
from elastic_agent.runtime.state.weight_watch import WeightWatch
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import done, in_thread

# An estimate of each snapshot's CPU seconds that this process cannot time: in the snapshot server,
# in the store, for the next step's fingerprint, and to refill the caches. Without it, small
# snapshots would exceed the overhead.
_COST_ELSEWHERE = 0.005


class Committer:
    """Call all methods but `cut_off` from the training thread, with the rank's GPU current."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        packer: Packer,
        settings: Settings,
        attachment: Attachment,
        collectives: StoreCollectives,
        restored: Restored,
        *,
        gpu: int,
        weights: WeightWatch,
        checker: ResumeChecker | None,
        steps: StepChecker,
        is_aborted: Callable[[], bool],
    ) -> None:
        """`is_aborted` must turn true before any abort of ours begins."""
        self._objects, self._attachment, self._collectives = objects, attachment, collectives
        self._snapshot_server, self._packer = attachment.snapshot_server, packer
        self._checker, self._weights, self._is_aborted = checker, weights, is_aborted
        self._steps = steps
        self._at_every_commit = settings.overhead is None
        self._save_every = settings.save_every if settings.folder else None
        self.step, self._saved = restored.step, restored.saved
        self._sealed = restored.step  # the step of the last sealed snapshot
        self._complete = restored.version
        # While a code update is on trial, the restored step stays in memory, and no step is saved.
        self._trial_until = attachment.resume_rules["trial_until"] if restored.source else 0
        # A bad step's trial also keeps the restored step, and saves none.
        self._trial_until = max(self._trial_until, steps.trial_until)
        self._restored_step = restored.step
        self._had_group = dist.is_initialized()
        self._schedule = Schedule(
            restored.step,
            overhead=settings.overhead,
            save_every=self._save_every,
            only_to_save=not attachment.is_the_agents,
            first_interval=restored.interval,
        )
        self._stop: PlannedStop | None = None
        self._must_stop = False  # whether a planned stop is due at the current commit
        self._is_for_a_trial = False  # whether a bad step's trial needs the current snapshot
        self._pinned, self._capacity = PinnedMemory(gpu), 0
        # Deferred after a restart: its imports take seconds, and would slow the first snapshot.
        self._load_saver = cache(partial(self._snapshot_server.load_saver, False))
        self._sealing: futures.Future[Any] = done()
        self._pending = done()
        self._store_lock = threading.Lock()  # held while the side thread uses the store
        self._states_size = 0  # the last snapshot's `Packed.states_size`
        self._lockstep, self._watchdog = Lockstep(collectives), SnapshotWatchdog()
        self._snapshots = 0  # how many this rank has taken

    def start(self) -> None:
        """Make sure that the restored step is in memory, and that a new neighbour has a copy."""
        attachment = self._attachment
        if not isinstance(attachment, AgentAttachment):
            return
        if self._complete:
            self._schedule.taken()
            self._pending = in_thread(partial(self._complete_restored, self._complete))
        else:
            with self._watchdog.fatal_errors():
                self._take()
            self._wait_for_snapshot()
            self._steps.halt_if_bad()  # A framework's first snapshot follows a step.
        attachment.committed(self.step)
        self._stop = PlannedStop(attachment.listen(), self._collectives, self._timeout_in_a_stop)

    def begin_commit(self, step: int) -> bool:
        """Return whether this commit must take a snapshot."""
        self._watchdog.check()
        if self._at_every_commit or self._pending.done():
            self._wait_for_snapshot()
        self._must_stop = self._stop is not None and self._stop.is_due()
        self._is_for_a_trial = self._steps.wants_a_snapshot()
        return self._schedule.is_due(step) or self._must_stop or self._is_for_a_trial

    def end_commit(self, step: int, *, takes_a_snapshot: bool, spent: float = 0.0) -> None:
        """`spent` is the seconds that the caller took to gather the objects for the snapshot."""
        if takes_a_snapshot:
            self._wait_for_snapshot()  # This is brief if the schedule chose this commit.
            self._steps.halt_if_bad()
        self.step = step
        self._weights.note_commit()
        if takes_a_snapshot:
            with self._watchdog.fatal_errors():
                self._take(spent)
            if self._is_for_a_trial:  # The next step may well fail.
                self._wait_for_snapshot()
        if not self._is_aborted():
            self._attachment.committed(step)
        if self._stop and self._must_stop:
            self._stop.wait(self._pending)

    def finish(self) -> None:
        """After the last commit: wait for the snapshot under way, and so for the other ranks."""
        self._wait_for_snapshot()
        self.check_end(may_raise=True)

    def check_end(self, *, may_raise: bool) -> None:
        """Compare the last commit with the other ranks'. The side thread must be idle."""
        if not self._is_aborted():
            saves = self._save_every is not None
            self._lockstep.check_end(self._snapshots, self.step, saves=saves, may_raise=may_raise)

    def is_as_in_last_snapshot(self) -> bool:
        """Whether the objects are as they were in this step's snapshot. This waits for the GPU."""
        self._sealing.result()
        packed = self._packer.pack(self._objects)
        try:
            saved = read_own(self._attachment, self._label().version)
        except LookupError:  # An abort has kept the snapshot from being sealed.
            return True
        return packed.has_same_states(saved, self._states_size)

    def stop_waiting(self, timeout: float | None) -> bool:
        """At exit: give up the snapshot under way unless it is complete, on all ranks alike.

        This waits for no other rank, as this rank may be failing. It does wait for the side threads
        to leave torch, since a thread that returns from torch during the interpreter's exit aborts
        the process. Return whether they left within `timeout`.
        """
        if self._stop:
            self._stop.close()
        self._collectives.cancel()
        is_sealed = bool(futures.wait([self._sealing], timeout).done)
        return self._store_lock.acquire(timeout=-1 if timeout is None else timeout) and is_sealed

    def take_last(self, *, at_exit: bool) -> None:
        """Take a snapshot of the last commit, if it has none. No copy goes to another node."""
        if self._sealed == self.step:
            return
        if self._weights.has_changed():
            notice(
                f"warning: rank {self._collectives.rank}'s weights have changed since "
                f"commit({self.step}), so the last checkpoint is of an earlier step. "
                "Call state.close() right after the loop."
            )
            return
        pending = PendingSnapshot(packed := self._packer.pack(self._objects))
        self._snapshot_server.reserve(pending.layout.size)
        buffer = free_of(self._attachment.buffers.own_in_use, self._complete)
        pending.copy(places := buffer.begin(pending.layout), by_way_of_clones=False)
        label, inspection = self._label(at_exit=at_exit), self._inspect(packed, places)
        self._seal(pending, inspection, buffer, label, needs_group=False)
        self._steps.halt_if_bad()
        if self._sealed != self.step and has_nccl_failed() and not self._is_aborted():
            notice(
                f"warning: NCCL has failed on rank {self._collectives.rank}, so step {self.step} "
                "cannot be trusted, and the last checkpoint is of an earlier step."
            )

    def cut_off(self) -> None:
        if self._stop:
            self._stop.cut_off()

    def close(self) -> None:
        """Call this only when the side thread is done or cut off, as this waits for it."""
        if self._stop:
            self._stop.close()
        futures.wait([self._pending])
        self._pinned.unpin()

    def _wait_for_snapshot(self) -> None:
        if error := self._pending.exception():
            with self._watchdog.fatal_errors():
                raise error

    def _take(self, spent: float = 0.0) -> None:
        began = time.perf_counter() - spent
        self._schedule.taken()
        pending = PendingSnapshot(packed := self._packer.pack(self._objects))
        self._states_size = packed.states_size
        if pending.layout.size > self._capacity:
            paused = time.perf_counter()
            in_thread(partial(self._grow, pending.layout.size)).result()
            began += time.perf_counter() - paused  # Growing happens once, so leave it out.
        buffer = free_of(self._attachment.buffers.own_in_use, self._complete)
        pending.copy(places := buffer.begin(pending.layout), by_way_of_clones=self._at_every_commit)
        label, inspection = self._label(), self._inspect(packed, places)
        seal = partial(self._seal, pending, inspection, buffer, label, needs_group=self._had_group)
        # With nothing to wait for or check, seal at once, in case the script dies in its next line.
        is_sealed_now = inspection.is_quick and not pending.is_on_a_gpu
        self._sealing = sealing = done(seal()) if is_sealed_now else in_thread(seal)
        cost = time.perf_counter() - began

        self._snapshots = number = self._snapshots + 1

        def complete() -> None:
            if (on_the_gpu := sealing.result()) is not None:
                is_first = self._check_lockstep(number, step_of(label.version))
                wanted = [name for names in inspection.replicated.values() for name in names]
                digests = self._snapshot_server.digests(label.version, wanted)
                self._snapshot_server.send_copy(label.version, self._complete)
                replicas = {
                    group: [digests[name] for name in names]
                    for group, names in inspection.replicated.items()
                }
                self._agree(
                    label.version, cost + on_the_gpu, replicas, number if is_first else None
                )
                self._load_saver()

        self._pending = in_thread(complete)
        if self._checker:
            self._checker.after_snapshot(label.version)

    def _inspect(self, packed: Packed, places: Mapping[str, memoryview]) -> Inspection:
        return self._steps.inspect(
            packed.tensors, lambda name: as_tensor(packed.entries[name], places[name])
        )

    def _check_lockstep(self, number: int, step: int) -> bool:
        """Return whether this rank is the first to take the snapshot, and so reports on it."""
        if not self._store_lock.acquire(blocking=False):  # The worker is exiting.
            return False
        try:
            is_first = self._lockstep.check_snapshot(number, step)
        finally:
            self._store_lock.release()
        if is_first:
            self._watchdog.note_under_way(step)
        return is_first

    def _grow(self, size: int) -> None:
        self._snapshot_server.reserve(size)
        memories = [buffer.mapped() for buffer in self._attachment.buffers.own_in_use]
        self._pinned.pin(memories)
        self._capacity = min(map(len, memories))

    def _is_on_trial(self, step: int) -> bool:
        return self._restored_step < step <= self._trial_until

    def _label(self, *, at_exit: bool = False) -> Label:
        update = self._attachment.resume_rules["version"] if self._is_on_trial(self.step) else 0
        version = version_of(self.step, self._collectives.name, update, round_number())
        series, rank = self._attachment.series, self._attachment.rank
        return Label(series, rank, version, at_exit, interval=self._schedule.interval)

    def _seal(
        self,
        pending: PendingSnapshot,
        inspection: Inspection,
        buffer: Buffer,
        label: Label,
        needs_group: bool,
    ) -> float | None:
        """Seal the snapshot, and return its GPU seconds. Return None if it cannot be trusted."""
        seconds = pending.finish()
        is_good = inspection.passes()
        if self._may_be_garbage(needs_group) or not is_good:
            return None
        if self._checker and not self._checker.allows_snapshot():
            return None
        buffer.seal(label)
        self._sealed = step_of(label.version)
        return seconds

    def _may_be_garbage(self, needs_group: bool) -> bool:
        """Whether an aborted collective, which returns garbage silently, may have fed the snapshot.

        The GPU's work is over by now, so if no abort has begun, none has touched the snapshot. A
        destroyed group cannot tell whether it was aborted. Only collectives on a GPU return
        garbage.
        """
        if self._is_aborted():
            return True
        if has_nccl_failed():
            self._watchdog.note_nccl_failure(self.step)
            return True
        if needs_group and torch.cuda.is_initialized() and not dist.is_initialized():
            self._watchdog.note_lost_group(self.step)
            return True
        return False

    def _complete_restored(self, version: str) -> None:
        self._snapshot_server.send_copy(version, None)
        self._grow(Layout(read_own(self._attachment, version).entries).size)
        self._agree(version, None, {})

    def _agree(
        self, version: str, cost: float | None, replicas: Digests, to_forget: int | None = None
    ) -> None:
        """Agree with all ranks that a snapshot is complete, on saving it, and on the next one.

        `replicas` are the digests to compare with other ranks'. `to_forget` is the snapshot's
        number, on the rank that was the first to take it.
        """
        step, every = step_of(version), self._save_every
        wants_save = every is not None and step // every > self._saved // every
        wants_save = wants_save and not self._is_on_trial(step)
        is_saving = wants_save and not self._at_every_commit and self._snapshot_server.is_saving()
        discard = partial(self._snapshot_server.discard, version)
        with self._store_lock, contextlib.suppress(Cancelled):
            vote = Vote(self._collectives, f"replicas/{step}", replicas)
            any_is_saving, differs = self._meet(step, is_saving, vote.differs)
            if not self._steps.accepts_replicas(step, vote, any_differs=differs, discard=discard):
                return
            self._complete = self._complete if self._is_on_trial(step) else version
            if to_forget:
                self._lockstep.forget(to_forget)
                self._watchdog.note_complete()
            # This thread's CPU time counts too, as it holds the GIL.
            cost = cost and cost + time.thread_time() + _COST_ELSEWHERE
            if cost and self._checker:
                cost = max(cost, self._checker.budget.least_cost_of_a_snapshot)
            if wants_save and not any_is_saving:
                self._saved = step
                self._snapshot_server.save(version)
            if not self._at_every_commit:
                plan, proposal = None, self._schedule.propose(cost)
                try:
                    plan = Plan(*self._collectives.maximum(f"plan/{step}", proposal))
                finally:
                    self._schedule.agree(plan)

    def _meet(self, step: int, *flags: bool) -> list[bool]:
        """Wait until every rank has the snapshot. Return whether any rank has set each flag."""
        try:
            return list(map(bool, self._collectives.maximum(f"step/{step}", list(map(int, flags)))))
        except dist.DistStoreError as error:
            if self.step == step:
                raise
            # Keep the error's type and text, which tell the agent that this rank was only waiting.
            raise dist.DistStoreError(
                f"{error}. Rank {self._collectives.rank} is at step {self.step}, and another rank "
                f"has not committed step {step}. {RULE}"
            ) from None

    def _timeout_in_a_stop(self) -> float:
        """If every commit takes a snapshot, a stop loses no step by giving up on a stuck rank."""
        pace = self._schedule.seconds_a_commit
        return 1 + 3 * (pace if math.isfinite(pace) else 0) if self._at_every_commit else math.inf
