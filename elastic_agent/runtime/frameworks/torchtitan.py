"""`prepare_trainer` for torchtitan's `Trainer`.

A snapshot holds the objects that torchtitan's checkpoint manager saves. The manager still saves as
configured, and does the loading if one of its own checkpoints is the newest state.
"""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from elastic_agent.runtime.checkpoints.access import names_in
from elastic_agent.runtime.frameworks.dcp_checkpoints import (
    METADATA,
    DistributedCheckpoints,
    step_of,
)
from elastic_agent.runtime.frameworks.framework_checkpoints import file_type, is_remote
from elastic_agent.runtime.frameworks.patching import Patches, replaced
from elastic_agent.runtime.frameworks.resumption import FOLDER, Resumption, refuse_a_second_training
from elastic_agent.runtime.run import run_id
from elastic_agent.runtime.state.hyperparameters import base_values, groups_in
from elastic_agent.runtime.state.settings import Settings

_TRAIN_STATE = "train_state"
_BAD_LOSS = "Loss is not finite"  # torchtitan raises this after the update of a step that it logs.


def prepare(trainer: Any, settings: Settings) -> None:
    # From torchtitan 0.4 on, the trainer has an engine, which has the manager.
    manager: Any = getattr(getattr(trainer, "engine", trainer), "checkpointer", None)
    if not hasattr(manager, "dcp_save") or not hasattr(manager, "states"):
        raise ValueError(
            "prepare_trainer() needs torchtitan 0.3 or later, with its default checkpoint manager "
            "switched on. Pass --checkpoint.enable, or from 0.4 on give the config a checkpointer."
        )
    train = trainer.train

    @functools.wraps(train)
    def resume_and_train() -> None:
        refuse_a_second_training(manager.folder)
        _keep_tensorboard_folder(trainer)
        with Patches() as patches:
            training = _Training(manager, settings)
            patches.wrap(manager, "load", training.load)
            patches.wrap(manager, "save", training.save)
            patches.wrap(manager, "dcp_save", training.save_if_good)
            patches.wrap(trainer, "train_step", training.train_step)
            patches.wrap(trainer, "should_continue_training", training.commit)
            train()
        training.finish()

    trainer.train = resume_and_train


class _Training:
    def __init__(self, manager: Any, settings: Settings) -> None:
        self._manager, self._settings = manager, settings
        self._resumption: Resumption | None = None
        # Skip the first commit: `state_dict` of a new optimizer makes a dummy step, which shifts
        # Adam's bias correction.
        self._may_lack_optimizer_state = True

    def load(self, load: Callable[..., bool], step: int = -1) -> bool:
        """`step` is the config's `load_step`."""
        manager = self._manager
        checkpoints = _Checkpoints(manager.folder, step)
        needs_mark = step != -1 or manager.exclude_from_loading
        folder = None if is_remote(manager.folder) or manager.load_only else manager.folder
        self._resumption = resumption = Resumption(
            folder,
            self._settings,
            checkpoints,
            asked=None,
            models=lambda: {
                f"model {number}": part for number, part in enumerate(manager.states["model"].model)
            },
            before_listing=checkpoints.mark_start_of_run if needs_mark else None,
        )
        resumption.hyperparameters.note_launch(manager.states)
        if resumption.tensors:
            with torch.no_grad():
                resumption.load(manager.states)
            resumption.end_loading()
            has_loaded, self._may_lack_optimizer_state = True, False
        elif resumption.path:
            excluded = manager.exclude_from_loading
            if excluded and checkpoints.is_from_this_run(resumption.path):
                excluded = []  # The exclusions apply only to the run's initial checkpoint.
            with replaced(manager, "exclude_from_loading", excluded):
                has_loaded = load(step=resumption.step)
        else:  # The run starts anew, perhaps from `initial_load_path`.
            has_loaded = load(step=step)
        # Only torchtitan's scheduler changes hyperparameters, so the state needs no record of them.
        saved = {"run": "", "values": base_values(groups_in(manager.states))}
        resumption.hyperparameters.settle(saved, manager.states)
        resumption.begin_checks()
        return has_loaded

    def train_step(self, train_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Have the step checked even if torchtitan raises for its loss, and before a validation."""
        resumption = self._resumption
        assert resumption
        try:
            train_step(*args, **kwargs)
        except RuntimeError as error:
            if not str(error).startswith(_BAD_LOSS):
                raise
            if not resumption.skips(self._step):
                resumption.end_step(self._step)
                raise
        resumption.end_step(self._step)

    def save(self, save: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        has_saved = save(*args, **kwargs)
        if has_saved and self._resumption:
            self._resumption.note_own_save(self._step)
        return has_saved

    def save_if_good(self, dcp_save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._resumption:
            self._resumption.before_own_save(self._step)
        return dcp_save(*args, **kwargs)

    @property
    def _step(self) -> int:
        return int(self._manager.states[_TRAIN_STATE].state_dict()["step"])

    def commit(self, should_continue_training: Callable[[], bool]) -> bool:
        """Commit. The loop calls this before each step, after any save and validation."""
        goes_on, states = should_continue_training(), self._manager.states
        if self._may_lack_optimizer_state:
            self._may_lack_optimizer_state = False
        elif resumption := self._resumption:
            commit = resumption.commit if goes_on else resumption.commit_the_end
            commit(self._step, lambda: states)
        return goes_on

    def finish(self) -> None:
        if self._resumption:
            self._resumption.finish()


class _Checkpoints(DistributedCheckpoints):
    """With `load_step`, a run rolls back to that step, and ignores earlier runs' later steps."""

    def __init__(self, folder: str, load_step: int) -> None:
        super().__init__(folder, required=[_TRAIN_STATE])
        self._load_step, self._marker = load_step, f"{self.folder}/.resilient-run-{run_id()}"

    def paths(self) -> list[str]:
        paths = [path for path in super().paths() if step_of(path)]  # Step 0 is a seed checkpoint.
        if self._load_step == -1:
            return paths
        return [p for p in paths if step_of(p) == self._load_step or self.is_from_this_run(p)]

    def mark_start_of_run(self) -> None:
        if not file_type(self.filesystem, self.folder) or file_type(self.filesystem, self._marker):
            return
        stopped = Path(self.folder, FOLDER)
        if self._load_step != -1 and any(name.startswith("step-") for name in names_in(stopped)):
            stopped.rename(f"{stopped}-set-aside-{secrets.token_hex(4)}")
        if run_id():
            self.filesystem.touch(self._marker)

    def is_from_this_run(self, path: str) -> bool:
        try:
            began, saved = map(self.filesystem.modified, (self._marker, f"{path}/{METADATA}"))
        except FileNotFoundError:
            return False
        return bool(saved > began)


def _keep_tensorboard_folder(trainer: Any) -> None:
    """Name the log folder after the run. torchtitan uses the minute of the process's start."""
    loggers = getattr(trainer.metrics_processor.logger, "_loggers", ())
    for logger in loggers if run_id() else ():
        if (writer := getattr(logger, "writer", None)) is None:
            continue
        old = writer.log_dir
        new = re.sub(r"[0-9]{8}-[0-9]{4}(?=(/(replica|rank)_[0-9]+)*$)", run_id(), old)
        if new == old or is_remote(old):
            continue
        writer.close()
        logger.writer = type(writer)(new, max_queue=writer.max_queue)
        for own_empty_log in Path(old).glob(f"events.out.tfevents.*.{os.getpid()}.*"):
            own_empty_log.unlink()
        with contextlib.suppress(OSError):
            os.removedirs(old)
