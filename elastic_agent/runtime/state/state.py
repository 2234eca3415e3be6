"""`elastic_agent.State`. The probe takes a thread in this module to be waiting for its peers."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, SupportsIndex, TypeVar

import torch
import torch.distributed as dist

from elastic_agent.runtime.errors import LATE_RANKS, NoRoomError, SaveError, last_line
from elastic_agent.runtime.heartbeat import heartbeat
from elastic_agent.runtime.notice import notice
from elastic_agent.runtime.recovery.link import Link
from elastic_agent.runtime.run import run_id
from elastic_agent.runtime.snapshot_server.client import AgentAttachment, Attachment, attach
from elastic_agent.runtime.snapshot_server.saves import SaveOrder
from elastic_agent.runtime.state import data_loaders, stateful
from elastic_agent.runtime.state.committer import Committer
from elastic_agent.runtime.state.devices import NO_GPU, has_nccl_failed, own_gpu
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.hyperparameters import Choice, Hyperparameters
from elastic_agent.runtime.state.in_memory import newest_in_memory
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.resume_check.checker import ResumeChecker
from elastic_agent.runtime.state.settings import CheckpointDir, Settings, as_step
from elastic_agent.runtime.state.sources import Restored, Sources
from elastic_agent.runtime.state.stoppages import Refusals
from elastic_agent.runtime.state.weight_watch import WeightWatch
from elastic_agent.runtime.state.wrappers import unwrapped
from elastic_agent.runtime.store_collectives import NO_LIMIT, StoreCollectives

# Under another launcher, how long a rank that exits waits for the others to join the last save.
EXIT_WAIT = 10.0

S = TypeVar("S", bound="State")


def lacks_a_group() -> bool:
    """Whether this is one of several ranks, and has joined no process group."""
    return not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1


def require_group(before: str) -> None:
    if lacks_a_group():
        raise RuntimeError(
            f"call init_process_group() before {before}, so that all ranks can agree on one step."
        )


class State:
    """A script's training state, which outlives its workers.

    Call its methods on every rank, at the same steps, from one thread. Under the resilient agent
    it is restored from the agents' memory. Under another launcher only the checkpoints remain.
    As a context manager, it is closed at the end of the block.

    Args:
        checkpoint_dir: A folder that every node can reach, for `torch.distributed.checkpoint`s.
        save_every: The steps between checkpoints. One is also saved at the end, and in a planned
            stop.
        keep: How many checkpoints are kept.
        overhead: The share of the training's time that snapshots may take. With None, every commit
            takes one, and waits until the one before has its copy on another node.
        hyperparameters: Which are to win, "new" or "saved", if the optimizers are made with other
            settings than in the run that has saved the state. With None, `restore` raises then.
        reset: The objects, or entries such as "progress.position", that may start afresh if the
            state was saved by another number of ranks.
    """

    _open: ClassVar["State | None"] = None  # A rank's buffers serve one at a time.
    _saves_only_in_a_stop = False
    _takes_a_last_snapshot = True
    _advice_if_inexact = "Hand to restore(): {}."

    def __init__(
        self,
        checkpoint_dir: CheckpointDir = None,
        save_every: int = 100,
        keep: int = 3,
        overhead: float | None = 0.02,
        *,
        hyperparameters: Choice = None,
        reset: Collection[str] = (),
    ) -> None:
        self._settings = Settings(
            checkpoint_dir, save_every, keep, overhead, hyperparameters, reset
        )
        self._folder = self._settings.folder  # The script may change its directory later.
        self._ownership = Ownership(self._folder.path) if self._folder else None
        self._disk = DiskAccess()
        self._in_memory: str | None = None  # the version to restore, unless the disk is ahead
        self._collectives: StoreCollectives | None = None
        self._attachment: Attachment | None = None
        self._committer: Committer | None = None
        self._checker: ResumeChecker | None = None
        self._has_restored = False
        self._refusals = Refusals()
        self._gpu = NO_GPU
        self._handled_at_start = sys.exc_info()[1]

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def restore(self, **objects: Any) -> int:
        """Load the latest step that every rank can have into `objects`, and return its number.

        That is the step to run next, and 0 at the very start. Call this once, after
        `init_process_group`, and before wrapping a model in DDP or after Accelerate's `prepare`
        or Fabric's `setup`. An object is anything with
        `state_dict` and `load_state_dict`, a `torch.Generator`, or a dict, which is changed in
        place, as are the tensors and containers in it. The global random generators of Python,
        NumPy and torch are restored too.
        """
        objects = {name: unwrapped(obj) for name, obj in objects.items()}
        for name, obj in objects.items():
            stateful.check(name, obj)
        if self._has_restored:
            raise RuntimeError("restore() has been called already. Give it all objects at once.")
        self._open_up()
        self._has_restored = True
        self._gpu = own_gpu(objects.values())
        with self._working():
            return self._restore(objects)

    def commit(self, step: SupportsIndex) -> None:
        """Say that the objects given to `restore` are ready to run `step`. Call it at every step.

        Now and then it copies them, as `overhead` allows. It never waits for a GPU. Do not catch
        its errors: after a failed snapshot no other can be taken, so the next call raises too.
        """
        with self._refusals.counted():
            committer = self._require_committer()
            if (step := as_step(step)) <= committer.step:
                raise ValueError(
                    f"commit({step!r}) follows step {committer.step}. Give the step to run next."
                )
        heartbeat()
        with self._working():
            if self._checker:
                self._checker.at_commit(step)
                self._check()
            committer.commit(step)

    def _require_committer(self) -> Committer:
        if self._committer:
            return self._committer
        if not self._has_restored:
            raise RuntimeError("call state.restore(...) before state.commit().")
        if State._open is self:
            raise RuntimeError("this State's restore() has failed. Do not catch its errors.")
        raise RuntimeError(
            "this State is closed, by close() or by another one's restore(). Give all objects "
            "to one State."
        )

    def close(self) -> None:
        """Save the last commit, and wait for that. It happens at exit otherwise.

        Call it right after the loop if the script goes on to change the objects, or needs the
        checkpoint. It waits for the other ranks, without a limit, and raises if the save fails.

        While an exception is being handled, as in a `finally`, it returns at once. The other ranks
        may never come, and this one may be in the middle of a step. The save is then left for the
        exit, and is made if the script exits with 0.
        """
        if not (self._committer and (error := self._error_in_flight())):
            self._close()
        elif self._folder:
            notice(
                f"close() was called while handling {type(error).__name__}, so the last save is "
                "made only if the script exits with 0."
            )

    def _error_in_flight(self) -> BaseException | None:
        error = sys.exc_info()[1]
        if not threading.main_thread().is_alive():  # An exit hook has called `close`.
            error = getattr(sys, "last_value", None)
        is_an_ordinary_end = isinstance(error, StopIteration) or (
            isinstance(error, SystemExit) and not error.code
        )
        return None if is_an_ordinary_end or error is self._handled_at_start else error

    def _close(self) -> None:
        try:
            if self._committer:
                self._save_last()
        except SaveError:  # After any other error, a release might wait for a rank that is gone.
            self._release()
            raise
        self._release()

    def _open_up(self) -> None:
        require_group("state.restore()")
        self._take_the_buffers()

    def _take_the_buffers(self) -> None:
        if State._open:
            State._open._close()
        State._open, self._pid = self, os.getpid()
        atexit.register(self._at_exit)

    def _restore(self, objects: dict[str, Any]) -> int:
        self._connect()
        self._packer = Packer(objects)
        self._hyperparameters.note_launch(objects)
        restored = self._sources().restore(
            objects, self._packer.originals, self._hyperparameters, self._settings.reset
        )
        self._packer.hyperparameters = self._hyperparameters.record
        if restored.source:
            data_loaders.resume_without_drawing(objects.values())
        self._make_checker(objects, restored)
        self._start(objects, restored)
        if self._checker:
            self._checker.begin_repeated_step()
        return restored.step

    def _make_checker(self, objects: Mapping[str, Any], restored: Restored) -> None:
        if isinstance(self._attachment, AgentAttachment) and self._collectives:
            self._checker = ResumeChecker(
                objects,
                self._attachment,
                self._collectives,
                restored,
                may_be_garbage=lambda: self._is_aborted() or has_nccl_failed(),
                advice=self._advice_if_inexact,
            )

    def _connect(self) -> tuple[Attachment, StoreCollectives]:
        self._collectives = StoreCollectives.for_default_group()
        self._attachment = attach(self._collectives.timeout.total_seconds())
        self._check()  # An abort that came before the attachment existed has not cut it off.
        is_update = bool(self._attachment.resume_rules["version"])
        self._hyperparameters = Hyperparameters(self._settings.hyperparameters, is_update=is_update)
        # Memory comes first, as it decides how long the disk is worth waiting for.
        self._in_memory = newest_in_memory(self._attachment, self._collectives)
        self._disk.is_optional = self._in_memory is not None
        if self._ownership:
            self._ownership.acquire(self._attachment, self._collectives, self._disk)
        return self._attachment, self._collectives

    def _sources(self, unreadable: Exception | None = None) -> Sources:
        assert self._attachment and self._collectives
        return Sources(
            self._attachment,
            self._folder,
            self._collectives,
            self._ownership,
            self._disk,
            self._in_memory,
            unreadable,
        )

    def _start(self, objects: Mapping[str, Any], restored: Restored) -> None:
        assert self._attachment and self._collectives
        self._prepare_saves(self._attachment, self._collectives, restored)
        self._committer = Committer(
            objects,
            self._packer,
            self._settings,
            self._attachment,
            self._collectives,
            restored,
            gpu=self._gpu,
            weights=WeightWatch(objects if self._folder and self._takes_a_last_snapshot else {}),
            checker=self._checker,
            is_aborted=self._is_aborted,
        )
        self._committer.start()

    def _prepare_saves(
        self, attachment: Attachment, collectives: StoreCollectives, restored: Restored
    ) -> None:
        if self._folder is None:
            return
        store: Any = collectives.where
        if attachment.is_the_agents:  # The agent's store is the one that outlives the workers.
            address = [os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])]
            store = address if collectives.size > 1 else None
        order = SaveOrder(
            folder=str(self._folder.path),
            keep=self._settings.keep,
            writers=restored.writers,
            run=run_id(),
            saved=restored.saved,
            store=store,
            session=f"{collectives.name}-saves",
            rank=collectives.rank,
            size=collectives.size,
            only_in_a_stop=self._saves_only_in_a_stop,
        )
        attachment.snapshot_server.prepare_saves(list(order))
        if restored.version is None:  # A restart from memory does it later, beside the training.
            attachment.snapshot_server.load_saver(True)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._check()
        try:
            with torch.cuda.device(self._gpu):
                yield
        except NoRoomError as error:
            # That error ends the job. If the state has fitted before, another node may do.
            if self._attachment and self._attachment.reached:
                raise MemoryError(str(error)) from None
            raise
        self._check()

    def _is_aborted(self) -> bool:
        return False

    def _check(self) -> None:
        """Raise if the round is over."""

    def _save_last(self, *, takes_a_snapshot: bool = True) -> None:
        assert self._committer and self._attachment
        with self._working():
            self._wait_for_the_others()
            if self._folder and takes_a_snapshot and self._takes_a_last_snapshot:
                self._committer.take_last(at_exit=False)
            self._check()
            if problem := self._attachment.snapshot_server.save_last(False, None):
                raise SaveError(f"the last save has failed: {problem}")

    def _wait_for_the_others(self) -> None:
        if self._checker:
            self._checker.wait(None)
        if self._committer:
            self._committer.finish()

    def _at_exit(self) -> None:
        committer, attachment = self._committer, self._attachment
        if os.getpid() != self._pid:
            return
        has_failed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception.
        if self._checker:
            if not has_failed:
                self._checker.wait(EXIT_WAIT)
            self._checker.close()
        if not (committer and attachment):
            return
        if not committer.stop_waiting(1 if has_failed else None) or not self._folder:
            return
        if has_failed:
            if isinstance(sys.last_value, KeyboardInterrupt) and not attachment.is_the_agents:
                # The objects may be in the middle of a step, so only a snapshot can be saved.
                attachment.snapshot_server.save_last(True, EXIT_WAIT)
            return
        committer.check_end(may_raise=False)
        try:
            with torch.cuda.device(self._gpu):
                if self._takes_a_last_snapshot:
                    committer.take_last(at_exit=True)
        except Exception as error:
            notice(
                f"warning: no snapshot could be taken at exit ({last_line(error)}), so the last "
                "checkpoint is of an earlier step. Call state.close() right after the loop."
            )
        # Our agent has the last save made once it has seen this process exit with 0.
        if attachment.is_the_agents:
            return
        # A rank that is late may have failed, and is then the one for the launcher to report.
        if attachment.snapshot_server.save_last(True, EXIT_WAIT) not in (None, LATE_RANKS):
            sys.stdout.flush()
            os._exit(1)  # An exception here would leave the exit code as it is.

    def _release(self) -> None:
        committer, attachment = self._committer, self._attachment
        if self._checker:
            self._checker.close()
        self._committer = self._attachment = self._collectives = self._checker = None
        if committer:
            committer.close()
        if attachment:
            attachment.close()
        self._leave_the_folder()
        if State._open is self:
            State._open = None
            atexit.unregister(self._at_exit)

    def _leave_the_folder(self) -> None:
        if self._ownership:
            self._ownership.release()


class RecoverableState(State):
    """The state of one call of a recoverable function. With no agent, it has no `link`."""

    def __init__(self, settings: Settings, link: Link | None) -> None:
        super().__init__(**vars(settings))
        self._link = link

    def finish(self) -> None:
        """Call this when the function has returned."""
        if self._committer and self._collectives:
            self._save_last(takes_a_snapshot=self._link is not None)
            if self._link:
                # If a rank fails from here on, the others are still there to go on with it.
                self._collectives.timeout = NO_LIMIT
                self._collectives.barrier("finished")

    def _close(self) -> None:
        self.finish()
        self._release()

    def cut_off(self) -> None:
        """Free every thread that waits in the state. Any thread may call this."""
        for part in (self._checker, self._committer, self._attachment):
            if part:
                part.cut_off()

    def release(self) -> None:
        """Call this after `finish`, or after an abort."""
        self._release()

    def abandon(self) -> None:
        """Call this if the function has failed by itself. It waits for no other rank."""
        if self._checker:
            self._checker.close()
        if self._committer:
            self._committer.stop_waiting(1)

    def _open_up(self) -> None:
        """`recoverable` ends this state itself, and has always allowed ranks without a group."""

    def _is_aborted(self) -> bool:
        return self._link is not None and self._link.is_aborted

    def _check(self) -> None:
        if self._link:
            self._link.check()
