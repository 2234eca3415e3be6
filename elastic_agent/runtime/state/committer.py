"""Takes a rank's snapshots at its commits, and hands each to a side thread."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.run import round_number
from elastic_agent.runtime.snapshot_server.client import AgentAttachment, Attachment
from elastic_agent.runtime.snapshots.buffer import Buffer, Label, Layout, step_of, version_of
from elastic_agent.runtime.snapshots.buffers import free_of
from elastic_agent.runtime.state.agreement import Agreement, Taken
from elastic_agent.runtime.state.copying.copier import Copied, Copier, PendingCopy
from elastic_agent.runtime.state.cost import Cost
from elastic_agent.runtime.state.devices import PinnedMemory, has_nccl_failed
from elastic_agent.runtime.state.guards import SnapshotWatchdog
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.planned_stop import PlannedStop
from elastic_agent.runtime.state.resume_check.checker import ResumeChecker
from elastic_agent.runtime.state.schedule import Faults, Schedule
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.state.sources import Restored, read_own
from elastic_agent.runtime.state.step_check.checker import Inspection, StepChecker
from elastic_agent.runtime.state.weight_watch import WeightWatch
from elastic_agent.runtime.store_collectives import StoreCollectives
from elastic_agent.runtime.threads import SideThread, done, in_thread, resolve

# Without a free core, a copy that began at once would hold the training thread in `commit`.
_HEAD_START = 0.001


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
        may_overlap: bool,
    ) -> None:
        """`is_aborted` must turn true before any abort of ours begins.

        `may_overlap` is false if the job's last save could be lost with an overlapped snapshot.
        """
        self._objects, self._attachment, self._collectives = objects, attachment, collectives
        self._snapshot_server, self._packer = attachment.snapshot_server, packer
        self._checker, self._weights, self._is_aborted = checker, weights, is_aborted
        self._steps = steps
        self._saves = settings.folder is not None
        self.step, self._restored = restored.step, restored
        self._sealed = restored.step  # the step of the last sealed snapshot
        self._disturbed: int | None = None  # the step whose weights changed during their copy
        # While a code update is on trial, the restored step stays in memory, and no step is saved.
        self._trial_until = attachment.resume_rules["trial_until"] if restored.source else 0
        # A bad step's trial also keeps the restored step, and saves none.
        self._trial_until = max(self._trial_until, steps.trial_until)
        self._had_group = dist.is_initialized()
        self._schedule = Schedule(
            restored.step,
            overhead=settings.overhead,
            save_every=settings.save_every if settings.folder else None,
            only_to_save=not attachment.is_the_agents,
            quiet_until=attachment.step_rules["raised_after"] if restored.source else 0,
            faults=Faults(attachment.resume_rules["faults"], attachment.resume_rules["trained"]),
            shortest_interval=lambda: checker.budget.shortest_interval if checker else 0.0,
        )
        self._stop: PlannedStop | None = None
        self._must_stop = False  # whether a planned stop is due at the current commit
        self._is_for_a_trial = False  # whether a bad step's trial needs the current snapshot
        self._copier = Copier(may_overlap=may_overlap and attachment.is_the_agents)
        self._pinned, self._capacity = PinnedMemory(gpu), 0
        self._buffers: list[Buffer] = []  # the buffers that are mapped and pinned
        self._sealing: futures.Future[Any] = done()
        self._side, self._pending = SideThread(), done()
        self._states_size = 0  # the last snapshot's `Packed.states_size`
        self._watchdog = SnapshotWatchdog()
        self._agreement = Agreement(
            attachment,
            collectives,
            restored,
            self._schedule,
            steps,
            self._watchdog,
            last_commit=lambda: self.step,
            on_loss=self._stop_overlapping,
        )
        self._snapshots = 0  # how many this rank has taken

    def start(self) -> None:
        """Make sure that the restored step is in memory, and that a new neighbour has a copy."""
        attachment = self._attachment
        if not isinstance(attachment, AgentAttachment):
            return
        if version := self._restored.version:
            self._schedule.taken()
            self._grow(Layout(read_own(attachment, version).entries).size)
            restored = Taken(version, None, self._capacity, is_urgent=True)
            self._pending = self._side.submit(partial(self._agreement.follow, restored))
        else:
            with self._watchdog.fatal_errors():
                self._take(is_urgent=True, may_be_lost=False)
            self._wait_for_snapshot()
            self._steps.halt_if_bad()  # A framework's first snapshot follows a step.
        attachment.committed(self.step)
        self._stop = PlannedStop(attachment.listen(), self._collectives, self._timeout_in_a_stop)

    def begin_commit(self, step: int) -> bool:
        """Return whether this commit must take a snapshot."""
        self._watchdog.check()
        if self._schedule.is_every_commit or self._pending.done():
            self._wait_for_snapshot()
        if self._agreement.transfer.done():
            self._raise_error_of(self._agreement.transfer)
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
            is_needed = self._must_stop or self._is_for_a_trial
            with self._watchdog.fatal_errors():
                self._take(
                    spent,
                    is_urgent=is_needed or self._schedule.is_every_commit,
                    may_be_lost=not (is_needed or self._schedule.is_past_a_save),
                )
            if self._is_for_a_trial:  # The next step may well fail.
                self._wait_for_snapshot()
        self._copier.note_commit()
        if not self._is_aborted():
            self._attachment.committed(step)
        if self._stop and self._must_stop:
            self._stop.wait(self._pending)

    def finish(self) -> None:
        """After the last commit: wait for the snapshot under way, and so for the other ranks."""
        self._wait_for_snapshot()
        self._raise_error_of(self._agreement.transfer)
        self.check_end(may_raise=True)

    def check_end(self, *, may_raise: bool) -> None:
        """Compare the last commit with the other ranks'. The side thread must be idle."""
        if not self._is_aborted():
            self._agreement.lockstep.check_end(
                self._snapshots, self.step, saves=self._saves, may_raise=may_raise
            )

    def is_as_in_last_snapshot(self) -> bool:
        """Whether the objects are as they were in this step's snapshot. This waits for the GPU."""
        self._sealing.result()
        packed = self._packer.pack(self._objects)
        try:
            saved = read_own(self._attachment, self._label().version)
        except LookupError:  # The snapshot was never sealed, as after an abort.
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
        self._agreement.cancel()
        is_sealed = bool(futures.wait([self._sealing], timeout).done)
        return self._agreement.wait_to_leave_the_store(timeout) and is_sealed

    def take_last(self, *, at_exit: bool) -> None:
        """Take a snapshot of the last commit, if it has none. No copy goes to another node."""
        if self._sealed == self.step:
            return
        if self._disturbed == self.step or self._weights.has_changed():
            notice(
                f"warning: rank {self._collectives.rank}'s weights have changed since "
                f"commit({self.step}), so the last checkpoint is of an earlier step. "
                "Call state.close() right after the loop."
            )
            return
        plan = self._copier.plan(packed := self._packer.pack(self._objects), self._objects)
        self._snapshot_server.reserve(plan.layout.size)
        for_the_trial = self._restored.version if self._is_on_trial(self.step) else None
        kept = *self._agreement.kept_versions, for_the_trial
        buffer = free_of(self._attachment.buffers.own_in_use, *kept)
        inspection = self._steps.inspect(packed.tensors, plan.places_in(buffer).__getitem__)
        pending = self._copier.begin(packed, buffer, may_be_lost=False)
        self._seal(pending, inspection, buffer, self._label(at_exit=at_exit), needs_group=False)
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
        futures.wait([self._side.close()])
        futures.wait([self._agreement.transfer])  # `_pending` may have begun a transfer.
        self._copier.close()
        self._pinned.unpin()

    def _wait_for_snapshot(self) -> None:
        self._raise_error_of(self._pending)

    def _raise_error_of(self, side_thread: futures.Future[Any]) -> None:
        if error := side_thread.exception():
            with self._watchdog.fatal_errors():
                raise error

    def _take(self, spent: float = 0.0, *, is_urgent: bool, may_be_lost: bool) -> None:
        began, cost = time.perf_counter() - spent, Cost()
        self._schedule.taken()
        plan = self._copier.plan(packed := self._packer.pack(self._objects), self._objects)
        self._states_size, size = packed.states_size, plan.layout.size
        if size > self._capacity or len(self._buffers) < 2 + self._agreement.has_a_third_buffer:
            paused = time.perf_counter()
            self._grow(size)
            began += time.perf_counter() - paused  # Growing happens once, so leave it out.
        buffer = free_of(self._buffers, *self._agreement.kept_versions)
        label = self._label()
        inspection = self._steps.inspect(packed.tensors, plan.places_in(buffer).__getitem__)
        pending = self._copier.begin(packed, buffer, may_be_lost=may_be_lost)
        self._snapshots += 1
        taken = Taken(
            label.version,
            self._snapshots,
            size,
            is_urgent=is_urgent,
            is_on_trial=self._is_on_trial(self.step),
            has_a_third_buffer=len(self._buffers) > 2,
            replicated=inspection.replicated,
            cost=cost.total,
        )
        seal = partial(self._seal, pending, inspection, buffer, label, needs_group=self._had_group)
        # With nothing to wait for or check, seal at once, in case the script dies in its next line.
        sealing = done(seal()) if inspection.is_quick and pending.is_done else futures.Future()

        def follow() -> None:
            time.sleep(_HEAD_START)
            with cost.of_copy():
                if not sealing.done():
                    resolve(sealing, seal)
            if copied := sealing.result():
                cost.held_up += copied.seconds
                self._agreement.follow(taken, is_sealed=copied.is_intact)

        cost.held_up = time.perf_counter() - began
        self._pending, self._sealing = self._side.submit(follow), sealing
        if self._checker:
            self._checker.after_snapshot(label.version)

    def _grow(self, size: int) -> None:
        self._snapshot_server.reserve(size)
        self._buffers = self._attachment.buffers.own_in_use
        memories = [buffer.mapped() for buffer in self._buffers]
        in_thread(partial(self._pinned.pin, memories)).result()
        self._capacity = min(map(len, memories))

    def _stop_overlapping(self, lost_step: int) -> None:
        self._copier.stop_overlapping()
        if self._collectives.rank == 0:
            notice(
                f"the snapshot of step {lost_step} is discarded, as the script may have changed a "
                "weight outside optimizer.step(). Later snapshots are copied within commit()."
            )

    def _is_on_trial(self, step: int) -> bool:
        return self._restored.step < step <= self._trial_until

    def _label(self, *, at_exit: bool = False) -> Label:
        update = self._attachment.resume_rules["version"] if self._is_on_trial(self.step) else 0
        version = version_of(self.step, self._collectives.name, update, round_number())
        series, rank = self._attachment.series, self._attachment.rank
        return Label(series, rank, version, at_exit)

    def _seal(
        self,
        pending: PendingCopy,
        inspection: Inspection,
        buffer: Buffer,
        label: Label,
        needs_group: bool,
    ) -> Copied | None:
        """Seal the snapshot if its copy is intact. Return None if its step cannot be trusted."""
        if not (copied := pending.finish()).is_intact:
            self._disturbed = step_of(label.version)
            return None if self._may_be_garbage(needs_group) else copied
        is_good = inspection.passes()
        if self._may_be_garbage(needs_group) or not is_good:
            return None
        if self._checker and not self._checker.allows_snapshot():
            return None
        buffer.seal(label)
        self._sealed = step_of(label.version)
        return copied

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

    def _timeout_in_a_stop(self) -> float:
        """If every commit takes a snapshot, a stop loses no step by giving up on a stuck rank."""
        if not self._schedule.is_every_commit:
            return math.inf
        pace = self._schedule.seconds_a_commit
        return 1 + 3 * (pace if math.isfinite(pace) else 0)
