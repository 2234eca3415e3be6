"""`prepare_trainer` for Lightning's `Trainer`, from `lightning` or from `pytorch_lightning`.

A snapshot is the dict that Lightning would save. It is got by a save to a path that our
`CheckpointIO` plug-in writes nothing to, and is given back when `fit` resumes from that path.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch.torch_version import TorchVersion

from elastic_agent.runtime.frameworks.foreign import is_remote
from elastic_agent.runtime.frameworks.lightning_checkpoints import LightningCheckpoints
from elastic_agent.runtime.frameworks.lightning_epochs import (
    begin_next_epoch,
    has_more_to_do,
    skip_done_batches,
)
from elastic_agent.runtime.frameworks.resumption import Resumption, is_first_in, replaced
from elastic_agent.runtime.state.deferred import Value

SNAPSHOT = "the resilient agents' snapshot"

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def prepare(trainer: Any, overhead: float | None) -> None:
    strategies, version = _package_of(trainer).strategies, _package_of(trainer).__version__
    if TorchVersion(version) < "2.5":
        raise RuntimeError(
            f"prepare_trainer() needs Lightning 2.5 or later. This is {version}, which makes a "
            "step twice when it resumes in the middle of an epoch. Upgrade it."
        )
    is_plain = isinstance(
        trainer.strategy, strategies.DDPStrategy | strategies.SingleDeviceStrategy
    )
    if not is_plain or isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        raise TypeError(
            f"prepare_trainer() serves Lightning with DDP or on one device, and this trainer has "
            f"{type(trainer.strategy).__name__}. Leave the call out, and resume with "
            'ModelCheckpoint(dirpath, save_last=True) and fit(ckpt_path="last").'
        )
    # Not a closure, because a strategy that spawns its processes pickles the trainer.
    trainer.fit = functools.partial(_fit, trainer, overhead)


def _package_of(trainer: Any) -> Any:
    packages = map(sys.modules.get, _FABRICS)
    return next(package for package in packages if package and isinstance(trainer, package.Trainer))


def _fabric(trainer: Any, module: str) -> Any:
    return importlib.import_module(f"{_FABRICS[_package_of(trainer).__name__]}.{module}")


def _fit(
    trainer: Any,
    overhead: float | None,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    ckpt_path: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    strategy = trainer.strategy
    fit = functools.partial(
        type(trainer).fit, trainer, model, train_dataloaders, val_dataloaders, datamodule
    )
    given = [str(c.dirpath) for c in trainer.checkpoint_callbacks if getattr(c, "dirpath", None)]
    home = next((f for f in (*given, trainer.default_root_dir) if not is_remote(f)), None)
    is_a_trial = trainer.fast_dev_run or any(  # A `Tuner` calls `fit` with such a callback.
        getattr(callback, "_early_exit", False) for callback in trainer.callbacks
    )
    if is_a_trial or not is_first_in(home or trainer.default_root_dir, trainer.global_rank):
        fit(ckpt_path, *args, **kwargs)
        return

    # With this environment Lightning starts the other processes itself, so each must choose alone.
    own_environment = _fabric(trainer, "plugins.environments").LightningEnvironment
    if not isinstance(getattr(strategy, "cluster_environment", None), own_environment):
        strategy.setup_environment()
    is_a_keyword = ckpt_path in ("last", "best", "hpc")
    checkpoints = _checkpoints_of(trainer, given, home)
    named = os.fspath(ckpt_path) if ckpt_path and not is_a_keyword else None
    resumption = Resumption(home, overhead, checkpoints, named=named)
    path, snapshot = resumption.path, Value()
    if resumption.tensors:
        path = SNAPSHOT
        resumption.load({"checkpoint": snapshot})
    elif not path and is_a_keyword and not given:
        path = ckpt_path  # Lightning may know of one from before the trainer was prepared.
    with _plugged_in(trainer, _Hooks(trainer, resumption), snapshot, checkpoints):
        fit(path, *args, **kwargs)
    resumption.finish()


def _checkpoints_of(trainer: Any, given: list[str], home: str | None) -> LightningCheckpoints:
    if len(given) < len(trainer.checkpoint_callbacks) and not trainer.loggers:
        given = [*given, os.path.join(trainer.default_root_dir, "checkpoints")]
    files = _fabric(trainer, "utilities.cloud_io")
    suffix = getattr(trainer.checkpoint_callback, "FILE_EXTENSION", ".ckpt")
    return LightningCheckpoints(given, home, suffix, files.get_filesystem)


@contextlib.contextmanager
def _plugged_in(
    trainer: Any, hooks: "_Hooks", snapshot: Value, checkpoints: LightningCheckpoints
) -> Iterator[None]:
    package, strategy = _package_of(trainer), trainer.strategy
    callback = package.callbacks.LambdaCallback(
        on_train_start=hooks.on_train_start,
        on_train_batch_end=hooks.on_train_batch_end,
        on_save_checkpoint=hooks.on_save_checkpoint,
    )
    own = strategy.checkpoint_io
    renames = type(own) is package.plugins.TorchCheckpointIO
    strategy.checkpoint_io = _CheckpointIO(own, snapshot, checkpoints, renames=renames)
    trainer.callbacks.append(callback)  # last, so that a step's own checkpoint is saved by then
    skipping = functools.partial(skip_done_batches, trainer, strategy.process_dataloader)
    try:
        with replaced(strategy, "process_dataloader", skipping):
            yield
    finally:
        trainer.callbacks = [other for other in trainer.callbacks if other is not callback]
        strategy.checkpoint_io = own


class _Hooks:
    def __init__(self, trainer: Any, resumption: Resumption) -> None:
        self._trainer, self._resumption = trainer, resumption
        self._step, self._has_left_one_out = resumption.step, False
        self._taking: Value | None = None

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._resumption.restore_generators()
        begin_next_epoch(trainer)
        # Only rank 0 gets the state of such an optimizer.
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers):
            self._resumption.end_snapshots("ZeroRedundancyOptimizer")

    def on_train_batch_end(self, trainer: Any, _: Any, __: Any, ___: Any, index: int) -> None:
        if trainer.global_step <= self._step:  # Gradients are being accumulated.
            return
        self._step = trainer.global_step
        # Two in a row are not left out, or an epoch of one batch would never have a snapshot.
        self._has_left_one_out = has_more_to_do(trainer, index) and not self._has_left_one_out
        if not self._has_left_one_out:
            self._resumption.commit(self._step, self._things)

    def on_save_checkpoint(self, _: Any, __: Any, checkpoint: dict[str, Any]) -> None:
        """Every rank gets the dict here, where only rank 0's plug-in does."""
        if self._taking:
            self._taking.value = checkpoint

    def _things(self) -> dict[str, Any]:
        self._taking = checkpoint = Value()
        self._trainer.save_checkpoint(SNAPSHOT, weights_only=False)
        self._taking = None
        return {"checkpoint": checkpoint}


class _CheckpointIO:
    """The trainer's own plug-in, but for snapshots."""

    def __init__(
        self, own: Any, snapshot: Value, checkpoints: LightningCheckpoints, *, renames: bool
    ) -> None:
        self._own, self._snapshot = own, snapshot
        self._checkpoints, self._renames = checkpoints, renames
        self.remove_checkpoint, self.teardown = own.remove_checkpoint, own.teardown

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, **options: Any) -> None:
        if path == SNAPSHOT:
            return
        path = os.fspath(path)
        self._checkpoints.note(path)
        if is_remote(path) or not self._renames:
            self._own.save_checkpoint(checkpoint, path, **options)
        else:
            # Lightning copies over the file from TMPDIR, so a kill could tear the only checkpoint.
            self._own.save_checkpoint(checkpoint, f"{path}.partial", **options)
            os.replace(f"{path}.partial", path)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> Any:
        if path != SNAPSHOT:
            return self._own.load_checkpoint(path, *args, **options)
        saved, self._snapshot.value = self._snapshot.value, None
        return saved
