"""`elastic_agent.State`, and the `Engine` that it shares with `recoverable` and the frameworks.

Two places know this module by name: the probe counts a thread in it as waiting for its peers, and
an abort does not interrupt a thread in it.
"""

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
from elastic_agent.runtime.state.guards import RefusalCounter
from elastic_agent.runtime.state.hyperparameters import Choice, Hyperparameters
from elastic_agent.runtime.state.in_memory import newest_in_memory
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.resume_check.checker import ResumeChecker
from elastic_agent.runtime.state.settings import CheckpointDir, Settings, as_step
from elastic_agent.runtime.state.sources import Restored, Sources
from elastic_agent.runtime.state.weight_watch import WeightWatch
from elastic_agent.runtime.store_collectives import NO_LIMIT, StoreCollectives

# Under another launcher, how long a rank that exits waits for the others to join the last save.
EXIT_WAIT = 10.0

S = TypeVar("S", bound="State")


def lacks_a_group() -> bool:
    """Whether this process is one of several ranks, and has joined no process group."""
    return not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1


def require_group(before: str) -> None:
    if lacks_a_group():
        raise RuntimeError(
            f"call init_process_group() before {before}, so that all ranks can agree on one step."
        )


class State:
    """A script's training state, which outlives its workers.

    Call its methods on every rank, at the same steps, from one thread. The resilient agent restores
    the state from the agents' memory. Under another launcher only the checkpoints remain.
    As a context manager, it is closed at the end of the block.

    Args:
        checkpoint_dir: A folder that every node can reach, for `torch.distributed.checkpoint`s.
        save_every: The steps between checkpoints. A checkpoint is also saved at the end, and in a
            planned stop.
        keep: How many checkpoints are kept.
        overhead: The share of the training's time that snapshots may take. With None, every commit
            takes a snapshot, after waiting until the previous one has its copy on another node.
        hyperparameters: Which values win, "new" or "saved", if the optimizers are made with other
            settings than in the run that saved the state. With None, `restore` raises in that case.
        reset: The objects, or entries such as "progress.position", that may start afresh if the
            state was saved by another number of ranks.
    """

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
        settings = Settings(checkpoint_dir, save_every, keep, overhead, hyperparameters, reset)
        self._engine = Engine(settings)

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def restore(self, **objects: Any) -> int:
        """Load the latest step that every rank can have into `objects`, and return its number.

        The number is the step to run next, and 0 at the very start. Call this once, after
        `init_process_group`, and before wrapping a model in DDP or after Accelerate's `prepare`
        or Fabric's `setup`. An object is anything with `state_dict` and `load_state_dict`, a
        `torch.Generator`, or a dict, which is changed in place, as are the tensors and containers
        in it. The global random generators of Python, NumPy and torch are restored too.
        """
        return self._engine.restore(objects)

    def commit(self, step: SupportsIndex) -> None:
        """Say that the objects given to `restore` are ready to run `step`. Call it at every step.

        Some commits take a snapshot, as `overhead` allows. None waits for a GPU. Do not catch the
        errors: after a failed snapshot no other can be taken, so the next call raises too.
        """
        self._engine.commit(step)

    def close(self) -> None:
        """Save the last commit, and wait for the save. Without this call, it happens at exit.

        Call it right after the loop if the script goes on to change the objects, or needs the
        checkpoint. It waits for the other ranks, without a limit, and raises if the save fails.

        While an exception is being handled, as in a `finally`, it returns at once. The other ranks
        may never come, and this rank may be in the middle of a step. The save is then left for the
        exit, and is made if the script exits with 0.
        """
        self._engine.close()


def state_with(engine: "Engine") -> State:
    """Return a `State` that runs on an existing engine, for `recoverable` to give its function."""
    state = State.__new__(State)
    state._engine = engine
    return state


class Engine:
    """Restores one rank's state, takes its snapshots, and has the last one saved.

    Args:
        is_recoverable: The engine serves one call of a recoverable function. `recoverable` ends it
            with `finish`, `release` or `abandon`, so it has no exit hook. It needs no group.
        link: The recoverable function's connection to its agent, if there is an agent.
        is_deferred: The objects are at hand only during a snapshot, so none is taken at the end.
        saves_only_in_a_stop: A trainer saves its own checkpoints, and releases `ownership` itself.
    """

    _open: ClassVar["Engine | None"] = None  # A rank's buffers serve one engine at a time.

    def __init__(
        self,
        settings: Settings,
        *,
        is_recoverable: bool = False,
        link: Link | None = None,
        is_deferred: bool = False,
        saves_only_in_a_stop: bool = False,
        ownership: Ownership | None = None,
        disk: DiskAccess | None = None,
    ) -> None:
        self._settings, self._is_recoverable, self._link = settings, is_recoverable, link
        self._is_deferred, self._saves_only_in_a_stop = is_deferred, saves_only_in_a_stop
        self._folder = folder = settings.folder  # The script may change its directory later.
        lacks_an_agent = is_recoverable and link is None
        self._takes_a_last_snapshot = bool(folder) and not (is_deferred or lacks_an_agent)
        self.ownership = ownership or (Ownership(folder.path) if folder else None)
        self.disk, self.refusals = disk or DiskAccess(), RefusalCounter()
        self.collectives: StoreCollectives | None = None
        self.attachment: Attachment | None = None
        self.committer: Committer | None = None
        self.checker: ResumeChecker | None = None
        self._has_opened, self._gpu = False, NO_GPU
        self._handled_at_start = sys.exc_info()[1]

    def restore(self, objects: Mapping[str, Any]) -> int:
        objects = {name: stateful.unwrapped(obj) for name, obj in objects.items()}
        for name, obj in objects.items():
            stateful.check(name, obj)
        if self._has_opened:
            raise RuntimeError("restore() has been called already. Give it all objects at once.")
        if not self._is_recoverable:
            require_group("state.restore()")
        sources = self.open(objects)
        with self.working():
            packer = Packer(objects)
            self.hyperparameters.note_launch(objects)
            restored = sources.restore(
                objects, packer.originals, self.hyperparameters, self._settings.reset
            )
            packer.hyperparameters = self.hyperparameters.record
            self.note_restored(objects, restored)
            self.start(objects, packer, restored)
            if self.checker:
                self.checker.begin_repeated_step()
        return restored.step

    def commit(self, step: SupportsIndex) -> None:
        with self.refusals.counted():
            committer = self._require_committer()
            if (step := as_step(step)) <= committer.step:
                raise ValueError(
                    f"commit({step!r}) follows step {committer.step}. Give the step to run next."
                )
        heartbeat()
        with self.working():
            if self.checker:
                self.checker.at_commit(step)
                self._raise_if_aborted()
            committer.end_commit(step, takes_a_snapshot=committer.begin_commit(step))

    def _require_committer(self) -> Committer:
        if self.committer:
            return self.committer
        if not self._has_opened:
            raise RuntimeError("call state.restore(...) before state.commit().")
        if Engine._open is self:
            raise RuntimeError("this State's restore() has failed. Do not catch its errors.")
        raise RuntimeError(
            "this State is closed, by close() or by another one's restore(). Give all objects "
            "to one State."
        )

    def open(self, objects: Mapping[str, Any]) -> Sources:
        """Attach to the snapshot server, and claim the folder. All ranks must call this at once."""
        if not self._is_recoverable:
            if Engine._open:
                Engine._open._finish_and_release()
            Engine._open, self._pid = self, os.getpid()
            atexit.register(self._at_exit)
        self._has_opened, self._gpu = True, own_gpu(objects.values())
        with self.working():
            self.collectives = collectives = StoreCollectives.for_default_group()
            self.attachment = attachment = attach(collectives.timeout.total_seconds())
            self._raise_if_aborted()  # An earlier abort could not cut off this attachment.
            choice, update = self._settings.hyperparameters, attachment.resume_rules["version"]
            self.hyperparameters = Hyperparameters(choice, is_update=bool(update))
            # Memory comes first, as it decides how long the disk is worth waiting for.
            in_memory = newest_in_memory(attachment, collectives)
            self.disk.is_optional = in_memory is not None
            if self.ownership:
                self.ownership.acquire(attachment, collectives, self.disk)
        return Sources(attachment, self._folder, collectives, self.ownership, self.disk, in_memory)

    def note_restored(self, objects: Mapping[str, Any], restored: Restored) -> None:
        """Prepare the data loaders and the resume check for the step that the job resumes at."""
        if restored.source:
            data_loaders.resume_without_drawing(objects.values())
        if isinstance(self.attachment, AgentAttachment) and self.collectives:
            advice = "Add to the state that is saved" if self._is_deferred else "Hand to restore()"
            self.checker = ResumeChecker(
                objects,
                self.attachment,
                self.collectives,
                restored,
                may_be_garbage=lambda: self._is_aborted() or has_nccl_failed(),
                advice=advice,
            )

    def start(self, objects: Mapping[str, Any], packer: Packer, restored: Restored) -> Committer:
        """Set up the saves and the snapshots that follow the `restored` step."""
        attachment, collectives = self.attachment, self.collectives
        assert attachment and collectives
        if self._folder:
            store: Any = collectives.where
            if attachment.is_the_agents:  # Only the agent's store outlives the workers.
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
            if restored.version is None:  # A restart from memory loads it later, while training.
                attachment.snapshot_server.load_saver(True)
        self.committer = committer = Committer(
            objects,
            packer,
            self._settings,
            attachment,
            collectives,
            restored,
            gpu=self._gpu,
            weights=WeightWatch(objects if self._takes_a_last_snapshot else {}),
            checker=self.checker,
            is_aborted=self._is_aborted,
        )
        committer.start()
        return committer

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Make the rank's GPU current in the block. Raise before and after it if aborted."""
        self._raise_if_aborted()
        try:
            with torch.cuda.device(self._gpu):
                yield
        except NoRoomError as error:
            # `NoRoomError` ends the job. But if the state has fitted before, another node may do.
            if self.attachment and self.attachment.reached:
                raise MemoryError(str(error)) from None
            raise
        self._raise_if_aborted()

    def _is_aborted(self) -> bool:
        return self._link is not None and self._link.is_aborted

    def _raise_if_aborted(self) -> None:
        if self._link:
            self._link.check()

    def close(self) -> None:
        """See `State.close`."""
        if not (self.committer and (error := self._error_in_flight())):
            self._finish_and_release()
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

    def _finish_and_release(self) -> None:
        try:
            self.finish()
        except SaveError:  # After any other error, a release might wait for a rank that is gone.
            if not self._is_recoverable:
                self.release()
            raise
        self.release()

    def finish(self) -> None:
        """After the last commit: wait for the other ranks, and have the last checkpoint saved."""
        committer, attachment, collectives = self.committer, self.attachment, self.collectives
        if not (committer or self._saves_only_in_a_stop):
            return
        with self.working():
            if self.checker:
                self.checker.wait(None)
            if committer:
                committer.finish()
            if self._saves_only_in_a_stop:
                return
            assert committer and attachment and collectives
            if self._takes_a_last_snapshot:
                committer.take_last(at_exit=False)
            self._raise_if_aborted()
            if problem := attachment.snapshot_server.save_last(False, None):
                raise SaveError(f"the last save has failed: {problem}")
        if self._link:  # No rank leaves while another can still fail and need it for a recovery.
            collectives.timeout = NO_LIMIT
            collectives.barrier("finished")

    def _at_exit(self) -> None:
        committer, attachment = self.committer, self.attachment
        if os.getpid() != self._pid:
            return
        has_failed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception.
        if self.checker:
            if not has_failed:
                self.checker.wait(EXIT_WAIT)
            self.checker.close()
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
        # Our agent orders the last save once it has seen this process exit with 0.
        if attachment.is_the_agents:
            return
        # A late rank may have failed. The launcher should then report that rank, and not this one.
        if attachment.snapshot_server.save_last(True, EXIT_WAIT) not in (None, LATE_RANKS):
            sys.stdout.flush()
            os._exit(1)  # An exception here would leave the exit code as it is.

    def cut_off(self) -> None:
        """Wake every thread that waits in the engine. Any thread may call this."""
        for part in (self.checker, self.committer, self.attachment):
            if part:
                part.cut_off()

    def abandon(self) -> None:
        """Stop the side threads after this rank has failed, without waiting for other ranks."""
        if self.checker:
            self.checker.close()
        if self.committer:
            self.committer.stop_waiting(1)

    def release(self) -> None:
        """Give up the buffers and the folder. Call this after `finish`, or after an abort."""
        committer, attachment = self.committer, self.attachment
        if self.checker:
            self.checker.close()
        self.committer = self.attachment = self.collectives = self.checker = None
        if committer:
            committer.close()
        if attachment:
            attachment.close()
        if self.ownership and not self._saves_only_in_a_stop:
            self.ownership.release()
        if Engine._open is self:
            Engine._open = None
            atexit.unregister(self._at_exit)
