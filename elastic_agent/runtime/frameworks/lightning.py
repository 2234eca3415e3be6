"""`prepare_trainer` for Lightning's `Trainer`, from `lightning` or from `pytorch_lightning`.

A snapshot holds the checkpoint dict that Lightning would save. To restore it, `fit` resumes from
the placeholder path `SNAPSHOT`. This module patches saving and loading. `lightning_loop` decides
when to take a snapshot, and resumes the loop.
"""

import functools
import importlib
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.torch_version import TorchVersion

from elastic_agent.boot._resilient_notice import notice
from elastic_agent.runtime.checkpoints.access import exists, retrying
from elastic_agent.runtime.frameworks.framework_checkpoints import OUR_KEY, is_remote
from elastic_agent.runtime.frameworks.lightning_checkpoints import LightningCheckpoints
from elastic_agent.runtime.frameworks.lightning_experiments import label_of
from elastic_agent.runtime.frameworks.lightning_loggers import keep_log_folders
from elastic_agent.runtime.frameworks.lightning_loop import ResumableLoop
from elastic_agent.runtime.frameworks.lightning_package import fabric_module, package_of
from elastic_agent.runtime.frameworks.patching import Patches
from elastic_agent.runtime.frameworks.portable import from_portable, to_portable
from elastic_agent.runtime.frameworks.resumption import Resumption, count_training
from elastic_agent.runtime.run import run_id
from elastic_agent.runtime.state.deferred import Value
from elastic_agent.runtime.state.disk_access import DiskAccess
from elastic_agent.runtime.state.planned_stop import PlannedStop
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.threads import done

SNAPSHOT = "the resilient agents' snapshot"
STOP_CHECKPOINT = "planned-stop"  # what a planned stop saves if snapshots are unsupported

_KEYWORDS = ("last", "best", "hpc")
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def prepare(trainer: Any, settings: Settings) -> None:
    package = package_of(trainer)
    if TorchVersion(package.__version__) < "2.5":
        raise RuntimeError(
            f"prepare_trainer() needs Lightning 2.5 or later. This is {package.__version__}, which "
            "makes a step twice when it resumes in the middle of an epoch. Upgrade it."
        )
    if not any(_uses(trainer, name) for name in _STRATEGIES) or _uses(trainer, "DeepSpeedStrategy"):
        raise TypeError(
            "prepare_trainer() serves Lightning on one device, and with DDP, FSDP or model "
            f"parallelism. This trainer has {type(trainer.strategy).__name__}. Leave the call "
            "out, and resume with ModelCheckpoint(dirpath, save_last=True) and "
            'fit(ckpt_path="last").'
        )
    # A closure would not do, because a strategy that spawns its processes pickles the trainer.
    trainer.fit = functools.partial(_fit, trainer, settings)


def _fit(
    trainer: Any,
    settings: Settings,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    ckpt_path: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    fit = functools.partial(
        type(trainer).fit, trainer, model, train_dataloaders, val_dataloaders, datamodule
    )
    is_a_trial = trainer.fast_dev_run or any(  # A `Tuner` calls `fit` with such a callback.
        getattr(callback, "_early_exit", False) for callback in trainer.callbacks
    )
    if is_a_trial:
        fit(ckpt_path, *args, **kwargs)
        return

    keep_log_folders(trainer)
    fit_call = _FitCall(trainer, settings, ckpt_path)
    callback = _callback_for(package_of(trainer).__name__, fit_call)
    trainer.callbacks.append(callback)
    try:
        with fit_call.patches:
            fit(None, *args, **kwargs)
    finally:
        trainer.callbacks = [other for other in trainer.callbacks if other is not callback]


def _callback_for(package: str, fit_call: "_FitCall") -> Any:
    """Build a callback of a new class, as Lightning drops one whose class the module also uses."""

    def pickled(_: object) -> tuple[Any, ...]:
        return _callback_for, (package, fit_call)

    hooks = {
        name: getattr(fit_call, name) for name in ("setup", "on_save_checkpoint", "on_fit_end")
    }
    base = importlib.import_module(package).Callback
    return type("ResilientCallback", (base,), {**hooks, "__reduce__": pickled})()


class _FitCall:
    """One call of `fit`. The work starts in `setup`, once the ranks have a process group."""

    def __init__(self, trainer: Any, settings: Settings, ckpt_path: Any) -> None:
        self._settings, self._asked = settings, ckpt_path
        callbacks, root = trainer.checkpoint_callbacks, trainer.default_root_dir
        self._dirpaths = [str(c.dirpath) for c in callbacks if getattr(c, "dirpath", None)]
        # Our own files go in the first local folder, if there is one.
        self._home = next((f for f in (*self._dirpaths, root) if not is_remote(f)), None)
        self._number = count_training(self._home or root)
        self.patches = Patches()
        self._is_taking_a_snapshot = self._has_checked_support = False
        self._stop: PlannedStop | None = None

    def setup(self, trainer: Any, _: Any, stage: str) -> None:
        if hasattr(self, "_trainer"):  # A callback has called `validate` or `test` within `fit`.
            return
        self._trainer, strategy = trainer, trainer.strategy
        self._handled_at_start = sys.exc_info()[1]
        named = os.fspath(self._asked) if self._asked and self._asked not in _KEYWORDS else None
        self._label = strategy.broadcast(self._find_label(named) if trainer.is_global_zero else "")
        self._checkpoints = self._find_checkpoints()
        self._resumption = Resumption(
            self._home,
            self._settings,
            self._checkpoints,
            asked=named,
            models=lambda: {"model": trainer.lightning_module},
            label=self._label,
        )
        self._loop = ResumableLoop(
            trainer,
            self._resumption,
            self.patches,
            begin_checks=self._begin_checks,
            commit=self._commit,
            commit_the_end=self._commit_the_end,
        )
        self.patches.wrap(trainer._checkpoint_connector, "resume_start", self._choose_path)
        self.patches.wrap(strategy, "load_checkpoint", self._load)
        self.patches.wrap(strategy, "save_checkpoint", self._save)
        self.patches.wrap(trainer, "save_checkpoint", self._save_if_good)

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        """Add our state for an exact resume. All ranks call this, since a barrier follows."""
        checkpoint[OUR_KEY] = {"label": self._label, "run": run_id()}
        if not self._loop.is_running or (self._is_failing() and trainer.world_size > 1):
            return
        own = self._loop.state_dict()
        if self._is_taking_a_snapshot:
            ranks = {trainer.global_rank: own}
        else:
            ranks = dict(enumerate(_gather(to_portable(own), trainer)))
        checkpoint[OUR_KEY] |= {
            "size": trainer.world_size,
            "ranks": ranks,
            "is_accumulating": self._loop.is_accumulating,
        }

    def on_fit_end(self, *_: Any) -> None:
        if self._stop:
            self._stop.close()
        self._resumption.finish()

    def _is_failing(self) -> bool:
        """Whether an exception has triggered this save, in which case other ranks may not join."""
        return sys.exc_info()[1] not in (None, self._handled_at_start)

    def _find_label(self, named: str | None) -> str:
        if self._dirpaths or self._home is None:
            return f"-{self._number}" if self._number > 1 else ""
        find = functools.partial(label_of, self._trainer, self._home, self._number, named)
        # A disk failure must raise: with a guessed label, the training would miss its checkpoints.
        return DiskAccess().attempt(find, self._home) or ""

    def _find_checkpoints(self) -> LightningCheckpoints:
        trainer, folders = self._trainer, self._dirpaths
        if len(folders) < len(trainer.checkpoint_callbacks) and not trainer.loggers:
            folders = [*folders, os.path.join(trainer.default_root_dir, "checkpoints")]
        filesystem_of = fabric_module(trainer, "utilities.cloud_io").get_filesystem
        return LightningCheckpoints(folders, self._home, self._suffix, filesystem_of, self._label)

    @property
    def _suffix(self) -> str:
        return str(getattr(self._trainer.checkpoint_callback, "FILE_EXTENSION", ".ckpt"))

    def _choose_path(
        self, resume_start: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Choose what to resume from. `path` is set only if Lightning found a checkpoint itself."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        if self._loop.has_begun:
            resume_start(path, *args, **kwargs)
            return
        if self._resumption.tensors:
            path = SNAPSHOT
        elif self._resumption.path:
            path = self._resumption.path
        elif self._asked in _KEYWORDS and (self._number > 1 or not self._dirpaths):
            # The keyword may mean a checkpoint of an earlier `fit`, or of an unprepared trainer.
            path = connector._select_ckpt_path(trainer.state.fn, self._asked, True, True)
        resume_start(path, *args, **kwargs)
        if "loops" in connector._loaded_checkpoint:
            self._loop.load_state_dict(
                self._rank_state(connector._loaded_checkpoint, is_a_file=path != SNAPSHOT),
                str(path),
                reload=functools.partial(connector.restore, path, *args, **kwargs),
            )

    def _rank_state(self, checkpoint: dict[str, Any], *, is_a_file: bool) -> dict[str, Any]:
        trainer, ours = self._trainer, checkpoint.get(OUR_KEY)
        if not ours or "ranks" not in ours:
            return {}
        is_resized = ours["size"] != trainer.world_size
        own = dict(ours["ranks"][0 if is_resized else trainer.global_rank])
        if is_resized:  # Rank 0's generators and data position do not apply to other ranks.
            for name in ("data", "generators", "epoch_generators"):
                own.pop(name, None)
            own["resized_from"] = ours["size"]
        return from_portable(own, trainer.strategy.root_device) if is_a_file else own

    def _load(self, load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._load_snapshot() if path == SNAPSHOT else load(path, *args, **kwargs)
        if path == SNAPSHOT or self._checkpoints.has_noted(str(path)):
            self._keep_best_checkpoints(checkpoint)
        return checkpoint

    def _keep_best_checkpoints(self, checkpoint: dict[str, Any]) -> None:
        """Keep `ModelCheckpoint`'s best scores, which it would drop in a new `version_N` folder."""
        for callback in self._trainer.checkpoint_callbacks:
            state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
            if "dirpath" in state and str(callback.dirpath) not in self._dirpaths:
                state["dirpath"] = callback.dirpath

    def _load_snapshot(self) -> Any:
        self._resumption.load({"checkpoint": (snapshot := Value())})
        if _uses(
            self._trainer, "ModelParallelStrategy"
        ):  # Lightning leaves this loading to the strategy.
            self._trainer.lightning_module.load_state_dict(snapshot.value["state_dict"])
            states = snapshot.value["optimizer_states"]
            for optimizer, state in zip(self._trainer.optimizers, states, strict=True):
                optimizer.load_state_dict(state)
        return snapshot.value

    def _save_if_good(
        self, save: Callable[..., None], filepath: Any, weights_only: Any = None, *a: Any, **k: Any
    ) -> None:
        """All ranks call the trainer's method, while one rank alone may call the strategy's."""
        step, has_all_ranks = self._trainer.global_step, not self._is_failing()
        if has_all_ranks:
            self._resumption.before_own_save(step)
        save(filepath, weights_only, *a, **k)
        if has_all_ranks:
            is_partial = weights_only or (self._loop.is_running and self._loop.is_accumulating)
            self._resumption.note_own_save(None if is_partial else step)

    def _save(
        self, save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        trainer, path = self._trainer, os.fspath(filepath)
        if self._is_failing() and not self._resumption.is_finite():
            notice(f"warning: {path} is not saved, as the weights are no longer finite.")
            return
        if trainer.is_global_zero:
            self._checkpoints.note(path)
        plugin = type(trainer.strategy.checkpoint_io)
        if is_remote(path) or plugin is not package_of(trainer).plugins.TorchCheckpointIO:
            save(checkpoint, filepath, **options)
            return
        # Lightning overwrites in place, so a kill could damage the only checkpoint. Rename instead.
        save(checkpoint, f"{path}.partial", **options)
        if trainer.is_global_zero and retrying(lambda: exists(f"{path}.partial")):
            _move_into_place(f"{path}.partial", path)

    def _begin_checks(self) -> None:
        self._check_snapshot_support()
        self._resumption.begin_checks()

    def _commit(self) -> None:
        trainer = self._trainer
        if self._stop and self._stop.is_due():
            assert self._home
            name = STOP_CHECKPOINT + self._label + self._suffix
            trainer.save_checkpoint(os.path.join(self._home, name))
            self._stop.wait(done())
        self._resumption.commit(trainer.global_step, self._snapshot)

    def _commit_the_end(self) -> None:
        self._check_snapshot_support()
        self._resumption.commit_the_end(self._trainer.global_step, self._snapshot)

    def _check_snapshot_support(self) -> None:
        """If snapshots are unsupported, have a planned stop save a Lightning checkpoint."""
        if self._has_checked_support:
            return
        self._has_checked_support = True
        if unsupported := self._unsupported_feature():
            self._stop = self._resumption.disable_snapshots(unsupported)

    def _unsupported_feature(self) -> str:
        if self._number > 1:  # A restart needs the first fit's last snapshot to skip that fit.
            return "a second fit in one folder"
        # Only rank 0 gets the state of such an optimizer.
        if any(hasattr(each, "consolidate_state_dict") for each in self._trainer.optimizers):
            return "ZeroRedundancyOptimizer"
        return "FSDPStrategy" if _uses(self._trainer, "FSDPStrategy") else ""

    def _snapshot(self) -> dict[str, Any]:
        trainer = self._trainer
        with Patches() as patches:
            patches.replace(self, "_is_taking_a_snapshot", True)
            if _uses(self._trainer, "ModelParallelStrategy"):  # Each rank saves its own shards.
                state_dict = trainer.lightning_module.state_dict
                patches.replace(trainer.strategy, "lightning_module_state_dict", state_dict)
                patches.replace(trainer.strategy, "optimizer_state", lambda each: each.state_dict())
            return {"checkpoint": Value(trainer._checkpoint_connector.dump_checkpoint(False))}


def _uses(trainer: Any, strategy_name: str) -> bool:
    return isinstance(trainer.strategy, getattr(package_of(trainer).strategies, strategy_name))


def _gather(own: dict[str, Any], trainer: Any) -> list[Any]:
    """Return every rank's part on rank 0, which writes the file."""
    if trainer.world_size == 1:
        return [own]
    parts = [None] * trainer.world_size if trainer.is_global_zero else None
    dist.gather_object(own, parts, dst=0)
    return parts or []


def _move_into_place(new: str, path: str) -> None:
    """Rename `new` to `path`. An old folder (a sharded checkpoint) must be moved aside first."""
    if not os.path.isdir(new) or not os.path.lexists(path):
        os.replace(new, path)
        return
    shutil.rmtree(old := f"{path}.old", ignore_errors=True)
    os.replace(path, old)
    os.replace(new, path)
    remove = shutil.rmtree if os.path.isdir(old) and not os.path.islink(old) else os.unlink
    remove(old)
