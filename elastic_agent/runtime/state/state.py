"""The `state` that a recoverable function is given.

A commit is complete once every rank has its snapshot, and another rank has a copy of each. That
happens beside the next step, and the next commit waits for it. So each rank holds two snapshots at
most, and a fault costs at most one committed step.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from elastic_agent.runtime.heartbeat import heartbeat
from elastic_agent.runtime.notice import notice
from elastic_agent.runtime.recovery.link import Link
from elastic_agent.runtime.state import StateLostError
from elastic_agent.runtime.state import snapshot as snapshots
from elastic_agent.runtime.state.agreement import NO_LIMIT, Agreement
from elastic_agent.runtime.state.devices import NO_GPU, own_gpu
from elastic_agent.runtime.state.disk import Disk
from elastic_agent.runtime.state.replicas import Replicas, Replicator
from elastic_agent.runtime.state.snapshot import Draft, Snapshot

# In a planned stop, how long to wait for the other ranks to say which steps they hold.
LAST_SAVE_WAIT = timedelta(seconds=10)


class State:
    """The state of one round.

    Call its methods on every rank, at the same steps, from one thread.
    """

    def __init__(self, replicas: Replicas, disk: Disk | None, link: Link | None) -> None:
        self._replicas, self._disk, self._link = replicas, disk, link
        self._objects: dict[str, Any] = {}
        self._agreement: Agreement | None = None
        self._replicator: Replicator | None = None
        self._step = self._saved = 0
        self._gpu = NO_GPU
        self._committing = self._saving = _done()

    def restore(self, **objects: Any) -> int:
        """Load the latest step that every rank can have into `objects`, and return its number.

        That is the step to run next, and 0 at the very start. Call this once, after
        `init_process_group` and before wrapping a model in DDP. An object is anything with
        `state_dict` and `load_state_dict`, or a `torch.Generator`. The global random generators of
        Python, NumPy and torch are restored too.
        """
        for name, thing in objects.items():
            if not snapshots.is_stateful(thing):
                raise TypeError(f"restore({name}=...) needs state_dict() and load_state_dict().")
        if self._agreement:
            raise RuntimeError("restore() has been called already. Give it all objects at once.")
        self._gpu = own_gpu(objects.values())
        with torch.cuda.device(self._gpu):
            return self._restore(objects)

    def commit(self, step: int) -> None:
        """Say that the objects given to `restore` are ready to run `step`.

        It copies them, and returns without waiting for a GPU. Commit less often to pay less. A
        commit waits for the other ranks as a collective does, up to the process group's timeout.
        """
        if self._agreement is None:
            raise RuntimeError("call state.restore(...) before state.commit().")
        if not isinstance(step, int) or step <= self._step:
            raise ValueError(
                f"commit({step!r}) follows step {self._step}. Give the step to run next."
            )
        heartbeat()
        self._committing.result()
        self._check()
        before, self._step = self._step, step
        if self._link or self._is_due(step):  # With no agent, only a checkpoint has use for it.
            with torch.cuda.device(self._gpu):
                draft = Draft(self._objects)
            self._committing = _in_thread(partial(self._commit, draft, step, before))

    def close(self) -> None:
        if self._replicator:
            self._replicator.close()

    def _check(self) -> None:
        if self._link:
            self._link.check()

    def _restore(self, objects: dict[str, Any]) -> int:
        self._agreement = agreement = Agreement.for_default_group()
        self._check()
        self._objects = objects
        if self._link and agreement.size > 1:
            self._connect_to_holder(agreement)
        on_disk = self._steps_on_disk(agreement)
        snapshot, source = self._latest(agreement, on_disk)
        # A checkpoint that turned out torn still shows how far the job had got.
        reached = max([self._link.reached if self._link else 0, *on_disk])
        self._report_restore(snapshot, source, reached, agreement)
        # Older snapshots stay until this restore is complete, in case another rank fails meanwhile.
        self._replicas.forget(after=snapshot.step if snapshot else -1)
        # Replicate before training goes on, because a newcomer holds no copy of its peer's state
        # yet.
        if self._link:
            self._complete(snapshot or Draft(objects).finish(agreement.rank, 0), None)
        if snapshot:
            snapshots.apply(snapshot, objects)
            self._step = snapshot.step
        return self._step

    def _connect_to_holder(self, agreement: Agreement) -> None:
        """Our copy is on the same local rank of the next seat. With one seat, on the next rank."""
        per_seat = int(os.environ["LOCAL_WORLD_SIZE"])
        holder = (agreement.rank + (per_seat if per_seat < agreement.size else 1)) % agreement.size
        self._replicator = replicator = Replicator(
            self._replicas, agreement.rank, agreement.timeout
        )
        self._check()  # An abort that came before the replicator existed has not cut it off.
        # Peers that run an earlier release look for this key, so it cannot be renamed.
        agreement.put(f"vault/{agreement.rank}", replicator.contact(os.environ["MASTER_ADDR"]))
        replicator.connect(agreement.get(f"vault/{holder}"))

    def _steps_on_disk(self, agreement: Agreement) -> list[int]:
        if self._disk is None:
            return []
        if agreement.rank == 0:
            self._disk.take_over(agreement)
            agreement.put("on-disk", self._disk.steps())
        return list(agreement.get("on-disk"))

    def _latest(self, agreement: Agreement, on_disk: list[int]) -> tuple[Snapshot | None, str]:
        disk, replicator, rank = self._disk, self._replicator, agreement.rank
        held = {*self._replicas.of(rank), *(replicator.steps_held() if replicator else ())}
        in_memory = max(agreement.intersection("held", held), default=-1)
        self._saved = max((step for step in on_disk if step <= in_memory), default=0)
        for step in (step for step in on_disk if step > in_memory):
            assert disk
            loaded = disk.load(step, rank, agreement.size)
            if agreement.intersection(f"load/{step}", [step] if loaded else []):
                self._saved = step
                return loaded, str(disk.folder)
        if in_memory >= 0:
            own = self._replicas.get(rank, in_memory)
            return own or (replicator.fetch(in_memory) if replicator else None), "memory"
        if on_disk and disk:
            raise StateLostError(
                f"every checkpoint in {disk.folder} is torn. To start from step 0, remove them."
            )
        return None, ""

    def _report_restore(
        self, snapshot: Snapshot | None, source: str, reached: int, agreement: Agreement
    ) -> None:
        if snapshot is None and reached:
            where = (
                f"{self._disk.folder} has no checkpoint"
                if self._disk
                else "there is no checkpoint_dir"
            )
            raise StateLostError(
                f"the job had reached step {reached}, but a rank's state was lost with its "
                f"copy, and {where}. To start from step 0, run the job again."
            )
        if agreement.rank != 0:
            return
        if snapshot is None:
            notice("there is nothing to restore: starting at step 0.")
        elif reached > snapshot.step:
            lost = f"{reached - snapshot.step} steps are lost: the job had reached step {reached}"
            notice(f"restored step {snapshot.step} from {source}. {lost}.")
        else:
            notice(f"restored step {snapshot.step} from {source}.")

    def _commit(self, draft: Draft, step: int, before: int) -> None:
        assert self._agreement
        snapshot = draft.finish(self._agreement.rank, step)
        # An aborted collective returns garbage and raises nothing, and the optimizer applies it.
        # The device's work is over, so if no abort has begun by now, none has touched this.
        self._check()
        if self._link:
            self._complete(snapshot, before)
        if self._is_due(step):
            self._save(snapshot)

    def _complete(self, snapshot: Snapshot, before: int | None) -> None:
        assert self._agreement and self._link
        self._replicas.keep(snapshot)
        if self._replicator:
            self._replicator.send_copy(snapshot)
        self._agreement.barrier(
            f"step/{snapshot.step}", None if before is None else f"step/{before}"
        )
        self._replicas.forget(before=snapshot.step)
        self._link.committed(snapshot.step)

    def _is_due(self, step: int) -> bool:
        return bool(
            self._disk and step // self._disk.save_every > self._saved // self._disk.save_every
        )

    def _save(self, snapshot: Snapshot) -> None:
        assert self._disk and self._agreement
        self._saving.result()
        self._saved = snapshot.step
        save = partial(self._disk.save, snapshot, self._agreement.clone(), f"save-{snapshot.step}")
        self._saving = _in_thread(save)

    def _finish(self) -> None:
        """Save after the function has returned, and stay while a rank may need our copy."""
        if self._agreement is None:
            return
        self._committing.result()
        last = self._replicas.get(self._agreement.rank, self._step)
        if self._disk and last and self._step > self._saved:
            self._save(last)
        self._saving.result()
        if self._link:
            self._agreement.timeout = NO_LIMIT  # A rank may have work of its own after the loop.
            self._agreement.barrier("finished")

    def _cut_off(self) -> None:
        if self._replicator:
            self._replicator.cut_off()

    def _end_round(self) -> None:
        """The function has unwound. A save that is under way can no longer be published."""
        self._objects = {}
        self._cut_off()
        self._committing.exception()
        # Drop the future, whose traceback would keep the snapshot alive.
        self._committing = _done()
        self._agreement = None

    def _save_last(self) -> None:
        """Save in a planned stop. Call this from a side thread, after `_cut_off`.

        No commit can complete any more, so there is a step that all ranks hold.
        """
        if not (self._disk and self._agreement):
            return
        rank = self._agreement.rank
        held = self._replicas.of(rank)
        try:
            agreement = self._agreement.clone()
            agreement.timeout = LAST_SAVE_WAIT
            if step := max(agreement.intersection("last", held), default=0):
                self._disk.save(held[step], agreement, "last-save")
        except Exception as error:  # The abort must follow, whatever went wrong.
            why = (str(error) or repr(error)).splitlines()[0]
            notice(f"rank {rank} could not save before the stop: {why}")


def _done() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Run `work` in a daemon thread. Python would wait for an executor's if the script failed."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="resilient-state", daemon=True).start()
    return future
