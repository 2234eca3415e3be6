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

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.errors import LATE_RANKS, BadStepError, NoRoomError, SaveError, last_line
from elastic_agent.runtime.heartbeat import heartbeat
from elastic_agent.runtime.probe import worker_handle
from elastic_agent.runtime.recovery.link import Link
from elastic_agent.runtime.run import run_id
from elastic_agent.runtime.snapshot_server.client import AgentAttachment, Attachment, attach
from elastic_agent.runtime.snapshot_server.saves import SaveOrder
from elastic_agent.runtime.snapshots import numa
from elastic_agent.runtime.state import data_loaders, stateful
from elastic_agent.runtime.state.committer import Committer
from elastic_agent.runtime.state.devices import NO_GPU, has_nccl_failed, own_gpu, pci_address
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.guards import RefusalCounter
from elastic_agent.runtime.state.hyperparameters import Choice, Hyperparameters
from elastic_agent.runtime.state.in_memory import versions_in_memory
from elastic_agent.runtime.state.ownership import Ownership
from elastic_agent.runtime.state.packing import Packer
from elastic_agent.runtime.state.resume_check.checker import ResumeChecker
from elastic_agent.runtime.state.settings import CheckpointDir, Settings, as_step
from elastic_agent.runtime.state.sources import Restored, Sources
from elastic_agent.runtime.state.step_check.checker import StepChecker
from elastic_agent.runtime.state.weight_watch import WeightWatch
from elastic_agent.runtime.store_collectives import NO_LIMIT, StoreCollectives

# Under another launcher, how long a rank that exits waits for the others to join the last save.
EXIT_WAIT = 10.0
# How long a rank that exits waits to compare its replicas. It may be failing, with `sys.exit(1)`.
_REPLICAS_WAIT = 1.0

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
    """Keeps a training loop's state safe, so that a restart loses only seconds of work.

    A `State` takes frequent snapshots into the agents' memory, each with a replica on another node,
    and saves checkpoints to disk in the background. Under another launcher, such as standard
    torchrun or plain `python`, only the checkpoints survive a restart.

    Create one `State` on every rank. Call its methods on every rank, at the same steps, from one
    thread. Used as a context manager, it calls `close` at the end of the block.

    Give all objects to one `State`. Restoring a second one closes the first and takes over its
    memory, so after a restart the first can be restored only from a checkpoint.

    Args:
        checkpoint_dir: The folder for checkpoints. Every node must be able to reach it, and no
            other running job may use it. With `None`, the state is kept only in memory.
        save_every: The number of steps between checkpoints. A checkpoint is also saved at the end
            of training and in a planned stop.
        keep: The number of checkpoints to keep. Older ones are deleted.
        overhead: The largest fraction of training time that snapshots may take, above 0 and at
            most 1. They take 0.2%, unless the job's faults are frequent enough to pay for more.
            With `None`, every commit takes a snapshot, and first waits until the previous snapshot
            has been replicated, and until any checkpoint that is still being written is on disk
            if another one is due.
        hyperparameters: What to do if an optimizer's settings, such as the learning rate, differ
            from those of the saved run. `"new"` uses the script's values, and `"saved"` uses the
            saved values. With `None`, `restore` raises `MismatchError`.
        reset: The names of the objects that may start afresh if the state was saved by a different
            number of ranks. A name is a keyword of `restore`, such as `"loader"`, or one entry of a
            dict, such as `"progress.position"`.
        keep_every: The number of steps between checkpoints that are never deleted, in addition to
            the newest `keep`. The first checkpoint at or after each multiple is kept, so give a
            multiple of `save_every`.

    Raises:
        TypeError: `checkpoint_dir` is not a path, or `reset` is not a list, tuple or set.
        ValueError: Another argument has an invalid value.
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
        keep_every: int | None = None,
    ) -> None:
        settings = Settings(
            checkpoint_dir, save_every, keep, overhead, hyperparameters, reset, keep_every
        )
        self._engine = Engine(settings)

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def restore(self, **objects: Any) -> int:
        """Register the objects that make up the state, and load the newest saved state into them.

        Call this once, on every rank, after `init_process_group` and `fully_shard`, and before
        wrapping the model in DDP. With Accelerate or Fabric, call it after `prepare` or `setup`.
        Like a collective, it waits for the other ranks, for at most the process group's timeout.

        All ranks load the same step: the newest one that is available to all of them, in a snapshot
        or a checkpoint. The global RNG state of Python, NumPy and torch is restored too.

        Args:
            **objects: Everything that changes during training, under names that stay the same from
                launch to launch. Each value is an object with `state_dict` and `load_state_dict`, a
                `torch.Generator`, or a dict. A dict is updated in place, as are the tensors and
                containers in it.

        Returns:
            The number of steps already completed, which is 0 in a new run. This is the value that
            was passed to `commit`, so a loop that counts from 0 continues with
            `range(completed, steps)`.

        Raises:
            StateLostError: The job had made progress, but none of it can be restored.
            MismatchError: The saved state does not fit this job, or another job uses the folder.
            DiskError: `checkpoint_dir` cannot be read, and there is no snapshot in memory.
            UnfitNodeError: This node cannot see `checkpoint_dir`, although other nodes can.
            NoRoomError: The snapshots do not fit into host memory.
            TypeError: An object is not of a supported kind, or its state cannot be pickled.
            RuntimeError: This is a second call, or the job has several ranks and no process group.
        """
        return self._engine.restore(objects)

    def commit(self, step: SupportsIndex) -> None:
        """Mark the end of a step, at which the registered objects are consistent and can be saved.

        Call this after `optimizer.step()`, at every step, on every rank, with the same value. Most
        calls return at once, and some take a snapshot, within `overhead`. No call waits for the
        GPU. A commit also counts as a heartbeat.

        Do not catch this method's errors. After a snapshot has failed, no later one can be taken.

        Args:
            step: The number of steps completed so far. In a loop that counts from 0, pass
                `step + 1`. It must be greater than in the previous call, and than the value that
                `restore` returned.

        Raises:
            ValueError: `step` has not increased, or the ranks have committed different steps.
            TypeError: `step` is not an integer, or an object's state cannot be pickled.
            RuntimeError: `restore` has not been called, or the `State` is closed.
            SnapshotsStopped: No further snapshot can be taken.
            BadStepError: A step has turned the state non-finite, under another launcher.
        """
        self._engine.commit(step)

    def close(self) -> None:
        """Save the last commit as a checkpoint, wait for the save, and stop taking snapshots.

        Call this on every rank, right after the loop and before `destroy_process_group`. It waits
        for the other ranks with no time limit of its own, so only hang detection ends that wait.
        If a script never calls `close`, the last save happens after the workers have exited 0.

        While an exception is being handled, as in an `except` or `finally` block, `close` returns
        at once, because the other ranks may never arrive and the step may be half done. The last
        save then happens only if the workers exit 0. `StopIteration` and `sys.exit(0)` count as
        normal ends.

        Raises:
            SaveError: The last checkpoint could not be saved.
            ValueError: Another rank is waiting for a step that this rank has not committed.
            BadStepError: As for `commit`.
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
        self.steps: StepChecker | None = None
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
            sources.roll_back(None)
            packer = Packer(objects)
            self.hyperparameters.note_launch(objects)
            restored = sources.restore(
                objects, packer.originals, self.hyperparameters, self._settings.reset
            )
            packer.hyperparameters = self.hyperparameters.record
            self.note_restored(objects, restored, sources).watch(objects)
            self.start(objects, packer, restored)
            if self.checker:
                self.checker.begin_repeated_step()
        return restored.step

    def commit(self, step: SupportsIndex) -> None:
        with self.refusals.counted():
            committer = self._require_committer()
            if (step := as_step(step)) <= committer.step:
                raise ValueError(
                    f"commit({step!r}) follows step {committer.step}. "
                    "Give the number of completed steps."
                )
        heartbeat()
        with self.working():
            self.end_step(step)
            committer.end_commit(step, takes_a_snapshot=committer.begin_commit(step))

    def end_step(self, step: int) -> None:
        """Run the checks of a commit. They may halt this rank until its round ends."""
        if self.steps:
            self.steps.end_step(step)
        if self.checker:
            self.checker.at_commit(step)
        self._raise_if_aborted()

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
        worker_handle().is_state_closed = False
        self._has_opened, self._gpu = True, own_gpu(objects.values())
        with self.working():
            self.collectives = collectives = StoreCollectives.for_default_group()
            cpus = numa.nearest_cpus(pci_address(self._gpu))
            self.attachment = attachment = attach(collectives.timeout.total_seconds(), cpus)
            self._raise_if_aborted()  # An earlier abort could not cut off this attachment.
            choice, update = self._settings.hyperparameters, attachment.resume_rules["version"]
            self.hyperparameters = Hyperparameters(choice, is_update=bool(update))
            # Memory comes first, as it decides how long the disk is worth waiting for.
            in_memory = versions_in_memory(attachment, collectives)
            self.disk.is_optional = bool(in_memory)
            if self.ownership:
                self.ownership.acquire(attachment, collectives, self.disk)
        return Sources(attachment, self._folder, collectives, self.ownership, self.disk, in_memory)

    def note_restored(
        self, objects: Mapping[str, Any], restored: Restored, sources: Sources
    ) -> StepChecker:
        """Prepare the data loaders and the checks for the step that the job resumes at."""
        if restored.source:
            data_loaders.resume_without_drawing(objects.values())
        if isinstance(self.attachment, AgentAttachment) and self.collectives:
            advice = "Add to the state that is saved" if self._is_deferred else "Hand to restore()"
            self.checker = ResumeChecker(
                objects,
                self.attachment,
                self.collectives,
                restored,
                may_be_garbage=self._may_be_garbage,
                advice=advice,
            )
        self.steps = StepChecker(
            sources.attachment,
            sources.collectives,
            restored.step,
            sources.skipped_steps(restored),
            may_be_garbage=self._may_be_garbage,
        )
        return self.steps

    def start(self, objects: Mapping[str, Any], packer: Packer, restored: Restored) -> Committer:
        """Set up the saves and the snapshots that follow the `restored` step."""
        attachment, collectives = self.attachment, self.collectives
        assert attachment and collectives and self.steps
        if self._folder:
            store: Any = collectives.where
            if attachment.is_the_agents:  # Only the agent's store outlives the workers.
                address = [os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])]
                store = address if collectives.size > 1 else None
            order = SaveOrder(
                folder=str(self._folder.path),
                keep=self._settings.keep,
                keep_every=self._settings.keep_every,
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
        # A framework's last snapshot cannot be taken again at the end, if it has been discarded.
        saves_the_last_snapshot = self._folder and not self._saves_only_in_a_stop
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
            steps=self.steps,
            is_aborted=self._is_aborted,
            may_overlap=not (self._is_deferred and saves_the_last_snapshot),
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

    def _may_be_garbage(self) -> bool:
        return self._is_aborted() or has_nccl_failed()

    def _raise_if_aborted(self) -> None:
        if self._link:
            self._link.check()

    def close(self) -> None:
        """See `State.close`."""
        if not (self.committer and (error := self._error_in_flight())):
            self._finish_and_release()
            return
        if self.steps:
            self.steps.before_failing()
        if self._folder:
            notice(
                f"the state is being closed while handling {type(error).__name__}, so this worker "
                "makes its last save only if the script exits with 0."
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
            if self.steps:
                self.steps.at_end(EXIT_WAIT)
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
        if os.getpid() != self._pid:
            return
        try:
            self._end_at_exit()
        except BadStepError as error:
            notice(f"error: {error}")
            sys.stdout.flush()
            os._exit(1)  # An exception here would leave the exit code as it is.
        finally:
            if self.steps:
                self.steps.close()

    def _end_at_exit(self) -> None:
        committer, attachment = self.committer, self.attachment
        has_failed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception.
        if self.steps and has_failed:
            self.steps.before_failing()
        if self.checker:
            if not has_failed:
                self.checker.wait(EXIT_WAIT)
            self.checker.close()
        if not (committer and attachment):
            return
        if not committer.stop_waiting(1 if has_failed else None):
            return
        if self.steps and not has_failed:
            with torch.cuda.device(self._gpu):
                self.steps.at_end(_REPLICAS_WAIT)
        if not self._folder:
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
        except BadStepError:
            raise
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
        for part in (self.checker, self.steps, self.committer, self.attachment):
            if part:
                part.cut_off()

    def abandon(self) -> None:
        """Stop the side threads after this rank has failed, without waiting for other ranks."""
        if self.checker:
            self.checker.close()
        if self.steps:
            self.steps.before_failing()
        if self.committer:
            self.committer.stop_waiting(1)
        if self.steps:
            self.steps.close()

    def release(self) -> None:
        """Give up the buffers and the folder. Call this after `finish`, or after an abort."""
        committer, attachment = self.committer, self.attachment
        if self.checker:
            self.checker.close()
        if self.steps:
            self.steps.close()
        self.committer = self.attachment = self.collectives = self.checker = self.steps = None
        if committer:
            worker_handle().is_state_closed = True
            committer.close()
        if attachment:
            attachment.close()
        if self.ownership and not self._saves_only_in_a_stop:
            self.ownership.release()
        if Engine._open is self:
            Engine._open = None
            atexit.unregister(self._at_exit)
