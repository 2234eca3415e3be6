"""`prepare_trainer` for Hugging Face's `Trainer`.

The trainer can only resume from a folder. To resume from a snapshot, it gets a temporary folder
with just `trainer_state.json`, and `hugging_face_loop` loads the rest.
"""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from elastic_agent.runtime.checkpoints.structure import STRUCTURE, read_structure
from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.frameworks.hugging_face_checkpoints import STATE_FILE, TrainerCheckpoints
from elastic_agent.runtime.frameworks.hugging_face_loop import ResumableLoop
from elastic_agent.runtime.frameworks.hugging_face_state import read_loop_state
from elastic_agent.runtime.frameworks.patching import Patches, do_nothing
from elastic_agent.runtime.frameworks.resumption import Resumption, refuse_a_second_training
from elastic_agent.runtime.run import run_id
from elastic_agent.runtime.state.settings import Settings
from elastic_agent.runtime.state.state import lacks_a_group
from elastic_agent.runtime.threads import done


def prepare(trainer: Any, settings: Settings) -> None:
    if lacks_a_group():
        raise RuntimeError(
            "this trainer has joined no process group, so each rank would train alone. On CPUs, "
            "give its TrainingArguments use_cpu=True."
        )
    train = trainer.train

    @functools.wraps(train)
    def resume_and_train(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = trainer.args.output_dir
        is_a_trial = (args[0] if args else kwargs.get("trial")) is not None
        if is_a_trial:
            return train(resume_from_checkpoint, *args, **kwargs)
        refuse_a_second_training(folder)
        unsupported = _unsupported_feature(trainer)
        resumption = Resumption(
            folder,
            settings,
            TrainerCheckpoints(folder, trainer.args.world_size),
            asked=_asked(resume_from_checkpoint),
            models=lambda: {"model": trainer.model},
            saves_in_a_stop=not unsupported,
        )
        _keep_tensorboard_folder(trainer)
        with Patches() as patches:
            path = _set_up(trainer, resumption, unsupported, patches)
            output = train(path, *args, **kwargs)
        resumption.finish()
        return output

    trainer.train = resume_and_train


def _asked(resume_from_checkpoint: Any) -> str | bool | None:
    if isinstance(resume_from_checkpoint, bool | None):
        return False if resume_from_checkpoint is False else None
    return str(os.fspath(resume_from_checkpoint)) or None


def _unsupported_feature(trainer: Any) -> str:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled:
        is_first = getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1
        return "FSDP version 1" if is_first else ""
    if trainer.args.auto_find_batch_size:  # This option restarts the loop within one `train` call.
        return "auto_find_batch_size"
    return "" if trainer.args.device.type in ("cpu", "cuda") else trainer.args.device.type


def _keep_tensorboard_folder(trainer: Any) -> None:
    """Name the log folder after the run. The default has the time and host, and so changes."""
    for callback in trainer.callback_handler.callbacks if run_id() else ():
        if hasattr(callback, "tb_writer") and getattr(callback, "logging_dir", "") is None:
            callback.logging_dir = os.path.join(trainer.args.output_dir, "runs", run_id())


def _set_up(trainer: Any, resumption: Resumption, unsupported: str, patches: Patches) -> str | None:
    """Add our callbacks until `patches` is closed. Return the folder to resume from."""
    path = resumption.path
    if resumption.tensors:
        path = patches.enter_context(tempfile.TemporaryDirectory(prefix="snapshot-"))
        progress = read_structure(bytes_of(resumption.tensors[STRUCTURE]))["progress"]
        Path(path, STATE_FILE).write_text(progress["state"])
        # The trainer would refuse a folder with no weights.
        patches.replace(trainer, "_load_from_checkpoint", do_nothing)
        saved = progress.get("loop", {})
    else:
        saved = read_loop_state(trainer, path) if path else None
    callbacks = [ResumableLoop(trainer, resumption, patches, saved)]
    if unsupported:
        callbacks.append(_SaveOnPlannedStop(resumption, unsupported))
    # Our callbacks go first, so that the script's callbacks see the restored state.
    trainer.callback_handler.callbacks[:0] = callbacks
    for callback in callbacks:
        patches.callback(trainer.remove_callback, callback)
    return path


class _SaveOnPlannedStop(TrainerCallback):
    """Has the trainer save its own checkpoint in a planned stop, if snapshots are unsupported."""

    def __init__(self, resumption: Resumption, unsupported: str) -> None:
        self._stop, self._is_stopping = resumption.disable_snapshots(unsupported), False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_stopping = self._stop is not None and self._stop.is_due()
        control.should_save |= self._is_stopping

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._stop and self._is_stopping:
            self._stop.wait(done())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._stop:
            self._stop.close()
