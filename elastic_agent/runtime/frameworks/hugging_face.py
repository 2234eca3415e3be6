"""`prepare_trainer` for Hugging Face's `Trainer`.

The trainer finds its place in the data only when it resumes from a folder. So for a snapshot it is
given a folder that has its `trainer_state.json` alone, and a callback then loads all the rest.
"""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from elastic_agent.runtime.checkpoints.outline import SKELETON, outline
from elastic_agent.runtime.checkpoints.tensors import bytes_of
from elastic_agent.runtime.frameworks.hugging_face_checkpoints import STATE_FILE, TrainerCheckpoints
from elastic_agent.runtime.frameworks.resumption import Resumption, is_first_in, replaced
from elastic_agent.runtime.state.state import lacks_a_group
from elastic_agent.runtime.threads import done


def prepare(trainer: Any, overhead: float | None) -> None:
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
        if is_a_trial or not is_first_in(folder, trainer.args.process_index):
            return train(resume_from_checkpoint, *args, **kwargs)
        is_a_path = not isinstance(resume_from_checkpoint, bool | None)
        obstacle = _obstacle_to_snapshots(trainer)
        resumption = Resumption(
            None if obstacle else folder,
            overhead,
            TrainerCheckpoints(folder, trainer.args.world_size),
            named=os.fspath(resume_from_checkpoint) if is_a_path else None,
        )
        with _resuming(trainer, resumption, obstacle) as path:
            output = train(path, *args, **kwargs)
        resumption.finish()
        return output

    trainer.train = resume_and_train


def _obstacle_to_snapshots(trainer: Any) -> str:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled:
        is_first = getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1
        return "FSDP version 1" if is_first else ""
    if trainer.args.auto_find_batch_size:  # It starts the loop again within one call.
        return "auto_find_batch_size"
    return "" if trainer.args.device.type in ("cpu", "cuda") else trainer.args.device.type


@contextlib.contextmanager
def _resuming(trainer: Any, resumption: Resumption, obstacle: str) -> Iterator[str | None]:
    """Return the folder for the trainer to resume from, and have our callbacks in place."""
    with contextlib.ExitStack() as stack:
        path = resumption.path
        if resumption.tensors:
            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="snapshot-"))
            saved = outline(bytes_of(resumption.tensors[SKELETON]))
            Path(path, STATE_FILE).write_text(saved["progress"]["state"])
            # This is the only private name that we use. It would refuse a folder with no weights.
            stack.enter_context(replaced(trainer, "_load_from_checkpoint", lambda *_, **__: None))
        callbacks = [
            _SaveInAStop(resumption, obstacle) if obstacle else _Snapshots(trainer, resumption),
            _NoStepPastTheLast(trainer, stack),
        ]
        # Ours come first, so that the script's own see what has been restored.
        trainer.callback_handler.callbacks[:0] = callbacks
        for callback in callbacks:
            stack.callback(trainer.remove_callback, callback)
        yield path


class _Snapshots(TrainerCallback):
    """It commits when a step begins, as the last one's evaluation and save are over only then.

    So a save that a fault has torn is always made again.
    """

    def __init__(self, trainer: Any, resumption: Resumption) -> None:
        self._trainer, self._resumption = trainer, resumption
        self._committed = -1

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._resumption.tensors:
            self._resumption.load(self._things())

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._resumption.restore_generators()
        if state.global_step > self._committed:
            self._committed = state.global_step
            self._resumption.commit(state.global_step, self._things)

    def _things(self) -> dict[str, Any]:
        trainer = self._trainer
        things = {
            "model": _Adapters(trainer.model) if _is_peft(trainer.model) else trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "progress": _Progress(trainer),
        }
        return {name: thing for name, thing in things.items() if thing is not None}


class _SaveInAStop(TrainerCallback):
    """With no snapshots, a planned stop has the trainer save a checkpoint of its own."""

    def __init__(self, resumption: Resumption, obstacle: str) -> None:
        self._stop, self._is_stopping = resumption.planned_stop(), False
        resumption.end_snapshots(obstacle)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_stopping = self._stop is not None and self._stop.is_due()
        control.should_save |= self._is_stopping

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._stop and self._is_stopping:
            self._stop.wait(done())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._stop:
            self._stop.close()


class _NoStepPastTheLast(TrainerCallback):
    """Resumed from its last step in the middle of an epoch, the trainer would make one more."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._stack = trainer, stack

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_training_stop = True
            self._stack.enter_context(
                replaced(self._trainer, "get_batch_samples", lambda *_, **__: ([], None))
            )


class _Progress:
    """The trainer's counters and logs, and the state of callbacks such as early stopping."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": json.dumps(vars(self._trainer.state), default=_as_plain_data),
            "flos": self._trainer.current_flos,
            "callbacks": {name: c.state()["attributes"] for name, c in self._callbacks().items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """The trainer has read its "state" by itself."""
        self._trainer.current_flos = saved["flos"]
        for name, callback in self._callbacks().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def _callbacks(self) -> dict[str, Any]:
        found = [
            c for c in self._trainer.callback_handler.callbacks if isinstance(c, ExportableState)
        ]
        return {f"{type(callback).__name__}.{n}": callback for n, callback in enumerate(found)}


class _Adapters:
    """A PEFT model without its frozen weights, which its checkpoints do not have either."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in self._model.state_dict(keep_vars=True).items()
            if not isinstance(value, torch.nn.Parameter) or value.requires_grad
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._model.load_state_dict(saved, strict=False)


def _is_peft(model: object) -> bool:
    return bool(getattr(model, "peft_config", None))


def _as_plain_data(value: Any) -> object:
    """A script may log a tensor or an array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
