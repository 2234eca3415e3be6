"""Runs one rank's saves in a thread, one at a time."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from elastic_agent.runtime.checkpoints.folder import Folder
from elastic_agent.runtime.errors import Cancelled, SaveError, last_line
from elastic_agent.runtime.snapshot_server.activity import Activity
from elastic_agent.runtime.snapshots.buffer import Layout, copy_bytes, step_of
from elastic_agent.runtime.snapshots.buffers import Buffers, Snapshot
from elastic_agent.runtime.snapshots.memory import Memory
from elastic_agent.runtime.threads import done, in_thread, resolve

if TYPE_CHECKING:
    from elastic_agent.runtime.checkpoints.saver import Saver

# A save that has taken this long and blocks the next one is reported as failed.
OVERDUE_AFTER = 600.0


class SaveOrder(NamedTuple):
    folder: str
    keep: int
    keep_every: int | None
    writers: list[str]  # the rounds that the folder may name as its writer
    run: str
    saved: int  # the latest step that is already in the folder
    # The next four fields are the arguments of `StoreCollectives`.
    store: Any
    session: str
    rank: int
    size: int
    only_in_a_stop: bool  # No last save follows the worker's exit.


class Saves:
    def __init__(
        self,
        order: SaveOrder,
        buffers: Buffers,
        memory: Memory,
        series: str,
        rank: int,
        activity: Activity,
        report: Callable[..., None],
    ) -> None:
        """`report` sends the agent one of the messages that `server` lists."""
        self._order, self._buffers, self._memory = order, buffers, memory
        self._series, self._rank, self._activity, self._report = series, rank, activity, report
        self._saver: Future[Saver] | None = None
        self._loading = threading.Lock()
        self._running: Future[Any] = done()
        # A periodic save either begins before the last save, which then waits for it, or never.
        # Two saves at once would remove each other's files.
        self._beginning, self._is_ending = threading.Lock(), False
        self._began = self._saved = order.saved  # steps; only rank 0 learns what is saved
        self._overdue_at = 0.0
        self._last = threading.Lock()
        self._last_outcome: list[str | None] = []

    def load_saver(self) -> "Future[Saver]":
        with self._loading:
            self._saver = self._saver or in_thread(self._connect)
            return self._saver

    def is_busy(self) -> bool:
        if self._running.done():
            return False
        if self._order.rank == 0 and time.monotonic() > self._overdue_at:
            self._overdue_at = time.monotonic() + OVERDUE_AFTER
            self._report(
                "failed save",
                f"step {self._began} is still not saved in {self._order.folder} after more than "
                f"{OVERDUE_AFTER / 60:g} min, and later saves are left out",
            )
        return True

    def begin(self, version: str) -> None:
        step = step_of(version)
        copied: Future[list[Snapshot | Exception]] = Future()
        with self._beginning:
            if self._is_ending:
                return
            earlier, self._began = self._running, step
            self._running = in_thread(lambda: self._save_periodic(step, copied.result()))

        def copy() -> list[Snapshot | Exception]:
            earlier.result()
            self._overdue_at = time.monotonic() + OVERDUE_AFTER
            if self._order.rank == 0:
                self._report("saving")
            return [self._read(version, as_copy=True)]

        resolve(copied, copy)
        copied.result()

    def save_last(self, has_exited: bool, timeout: float | None) -> str | None:
        if has_exited and self._order.only_in_a_stop:
            return None
        with self._last:
            if not self._last_outcome:
                outcome = self._attempt(lambda saver: self._save_last(saver, has_exited, timeout))
                self._last_outcome.append(outcome)
            return self._last_outcome[0]

    def ask_for_a_stop(self, seconds: float) -> None:
        """Ask the other seats to begin a planned stop. They hear of it in `wait_for_a_stop`."""
        self.load_saver().result().collectives.clone().put("stop", seconds)

    def wait_for_a_stop(self) -> float:
        """Wait for `ask_for_a_stop`, and return its seconds. Raises if the store has gone."""
        collectives = self.load_saver().result().collectives.clone()
        # Import only after the saver has: two threads that import torch at once can break it.
        import torch.distributed as dist

        while True:
            with contextlib.suppress(dist.DistStoreError):  # Each wait times out after a week.
                return float(collectives.get("stop"))

    def _connect(self) -> "Saver":
        with self._activity.of_this_thread():
            from elastic_agent.runtime.checkpoints.saver import Saver
            from elastic_agent.runtime.store_collectives import StoreCollectives

        order = self._order
        store = tuple(order.store) if isinstance(order.store, list) else order.store
        collectives = StoreCollectives(store, order.session, order.rank, order.size)
        self._activity.share_through(collectives)
        return Saver(
            Folder(order.folder),
            order.keep,
            order.keep_every,
            order.writers,
            order.run,
            collectives,
            on_write=self._activity.note_write,
            warn=partial(self._report, "warning"),
        )

    def _attempt(self, work: Callable[["Saver"], None]) -> str | None:
        """Run `work`. If it fails, report the error to the agent, and return its message."""
        try:
            work(self.load_saver().result())
        except Cancelled:
            return None  # The round is over, and the next will save what it restores.
        except Exception as error:
            is_explained = isinstance(error, SaveError)
            problem = str(error) if is_explained else f"a save has failed: {last_line(error)}"
            self._report("no saver" if self.load_saver().exception() else "failed save", problem)
            return problem
        return None

    def _save(self, saver: "Saver", topic: str, step: int, snapshot: Snapshot | Exception) -> None:
        began = time.monotonic()
        with self._activity.of_this_thread():
            saver.save(topic, step, snapshot)
        if self._order.rank == 0:
            self._saved = step
            self._report("saved", step, time.monotonic() - began)
            with contextlib.suppress(OSError):
                self._report("kept", "State", [one.step for one in saver.folder.checkpoints()])
        else:
            self._saved = 0

    def _save_periodic(self, step: int, copy: list[Snapshot | Exception]) -> None:
        """The snapshot is taken out of `copy`, to free it before the metadata is written."""

        def work(saver: "Saver") -> None:
            self._save(saver, f"save-{step}", step, copy.pop())
            with self._activity.of_this_thread():
                saver.add_metadata()

        self._attempt(work)

    def _save_last(self, saver: "Saver", has_exited: bool, timeout: float | None) -> None:
        from elastic_agent.runtime.store_collectives import NO_LIMIT

        if timeout is not None:  # `stop_grace` may be infinite, which no timedelta can hold.
            timeout = min(timeout, NO_LIMIT.total_seconds())
        with self._beginning:
            self._is_ending = True
        buffers = self._buffers
        versions = buffers.versions(self._series, self._rank, buffers.own, at_exit=has_exited)
        last, version = saver.agree_on_last(versions, self._began, timeout)
        self._running.result()
        problem = None
        if version and last.is_newer(step_of(version), than=self._saved):
            try:
                self._save(last, "last-save", step_of(version), self._read(version, as_copy=False))
            except SaveError as error:  # Only rank 0 knows, and the other ranks wait for it below.
                problem = error
        with self._activity.of_this_thread():
            last.add_last_metadata()
        if problem:
            raise problem

    def _read(self, version: str, *, as_copy: bool) -> Snapshot | Exception:
        """Return an error instead of raising it: the other ranks wait for this rank either way."""
        try:
            snapshot = self._buffers.read(self._series, self._rank, version)
            return self._copy_of(snapshot) if as_copy else snapshot
        except Exception as error:
            return error

    def _copy_of(self, snapshot: Snapshot) -> Snapshot:
        """Copy a snapshot to private memory, so that new ones can be taken during a slow save."""
        layout = Layout(snapshot.entries)
        with self._memory.reserving(layout.size, "a copy to save") as filled:
            private = mmap.mmap(-1, layout.size, mmap.MAP_PRIVATE)
            data = layout.views(memoryview(private))
            for name, view in data.items():
                copy_bytes(view, snapshot.data[name])
                filled(len(view))
        snapshot.check()
        return Snapshot(snapshot.entries, data, sources={})
