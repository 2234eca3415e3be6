"""Makes the loop of Hugging Face's `Trainer` take snapshots and resume exactly.

The stock trainer derives its data position from the step, and skips batches with different random
numbers than the epoch had. This module saves the position, and a `ResumableLoader` restores it.

This module patches private methods of the trainer. The tests compare resumed runs with undisturbed
runs, and so fail when a release changes those methods.
"""

import inspect
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers.trainer
from transformers import TrainerCallback

from elastic_agent.runtime.checkpoints.parts import MismatchError
from elastic_agent.runtime.frameworks import hugging_face_state
from elastic_agent.runtime.frameworks.hugging_face_state import ChangingWeights
from elastic_agent.runtime.frameworks.patching import Patches, do_nothing
from elastic_agent.runtime.frameworks.replay import draws, resumable
from elastic_agent.runtime.frameworks.replay.loader import ResumableLoader, bare_state
from elastic_agent.runtime.frameworks.resumption import OTHER_BATCHES, Resumption
from elastic_agent.runtime.run import is_this_run, run_id
from elastic_agent.runtime.state import generators

_DEFAULT_FOLDER = "trainer_output"


class ResumableLoop(TrainerCallback):
    """Takes a snapshot before a step's batches are fetched, and resumes at that point.

    The previous step's evaluation and save are over by then, so an interrupted save is always
    redone.
    """

    def __init__(
        self,
        trainer: Any,
        resumption: Resumption,
        patches: Patches,
        saved: Mapping[str, Any] | None,
    ) -> None:
        """`saved` is None for a new training, and empty for an unprepared trainer's checkpoint."""
        self._trainer, self._resumption = trainer, resumption
        # `auto_find_batch_size` may restart the loop with another batch size.
        self._saved = {} if saved and trainer.args.auto_find_batch_size else saved
        self._progress = hugging_face_state.Progress(trainer, self._state_dict)
        self._loader: ResumableLoader | None = None
        self._length: int | None = None  # The loader's length. The trainer also reads it only once.
        self._epoch, self._batches = -1, 0  # `_batches` counts the fetches in this epoch.
        self._has_epoch_ended, self._epoch_generators = False, draws.States()
        self._began, self._earlier_seconds = time.time(), 0.0
        self._has_begun = self._is_over = False
        self._rejoins_epoch = False  # The first epoch is the rest of the saved one.
        self._trainer_has_skipped = False  # The trainer skips the done batches without our loader.
        self._load_generators = trainer._load_rng_state
        self._while_resuming = patches.enter_context(Patches())

        patches.wrap(trainer, "get_train_dataloader", self._wrap_loader)
        patches.wrap(trainer, "get_batch_samples", self._fetch_step)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._end_step_before)
        patches.wrap(trainer, "_save_checkpoint", self._save_if_good)
        patches.wrap(trainer, "_save_rng_state", self._save_in_checkpoint)
        patches.wrap(transformers.trainer, "skip_first_batches", self._skip)
        patches.wrap(trainer, "_load_optimizer_and_scheduler", self._note_launch_before)
        patches.wrap(transformers.trainer, "deepspeed_load_checkpoint", self._note_launch_before)
        # Early releases have the whole loop in one method.
        self._can_choose_start = hasattr(trainer, "_finalize_training")
        if self._can_choose_start:
            patches.wrap(trainer, "_init_training_state", self._choose_start)
            patches.wrap(trainer, "_finalize_training", self._end_training)
        if self._saved:
            self._refuse_another_scripts_state(self._saved)
            self._drop_position_if_resized(self._saved)
            patches.replace(trainer, "_load_rng_state", do_nothing)
            self._while_resuming.replace(trainer.args, "eval_on_start", False)

    # Callback hooks.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, self._has_begun = self._trainer, True
        self._note_launch_before(do_nothing)
        self._unsaved = hugging_face_state.UnsavedState(trainer)
        is_peft = getattr(trainer.model, "peft_config", None)
        self._weights = ChangingWeights(trainer.model) if is_peft else None
        if args.ignore_data_skip and not self._is_sized:
            self._resumption.say(
                "warning: with ignore_data_skip=True, a restart begins the data stream again, so "
                "a fault changes the result. Leave that argument out for exact restarts."
            )
        if self._saved is None:
            return
        if not self._can_choose_start:
            self._follow_trainers_start(self._saved)
        self._load_snapshot()
        hugging_face_state.load_callback_states(trainer, self._saved.get("callbacks", {}))
        self._is_over |= state.global_step >= state.max_steps
        control.should_training_stop = self._is_over
        if self._loader is not None:
            data = self._saved.get("data") or bare_state(self._batches)
            with generators.preserved():
                self._loader.load_state_dict(data, is_finished=not self._needs_batches)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._unsaved.watch_attributes()
        if self._saved is not None and self._rejoins_epoch:
            draws.set_global_states(self._saved.get("epoch_generators", {}))
        else:
            self._restore()
            self._epoch, self._batches = self._epoch + 1, 0
        self._has_epoch_ended, self._epoch_generators = False, draws.global_states()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._restore()
        self._has_epoch_ended = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        handler = self._trainer.callback_handler
        if type(handler.train_dataloader) is _LoaderProxy and self._loader is not None:
            handler.train_dataloader = self._loader.loader

    def on_save(self, *_: Any, **__: Any) -> None:
        self._resumption.note_own_save(self._trainer.state.global_step)

    # Wrappers of the trainer's methods.

    def _note_launch_before(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._resumption.hyperparameters.values:
            self._resumption.hyperparameters.note_launch(self._optimization)
        return load(*args, **kwargs)

    def _wrap_loader(self, get_train_dataloader: Callable[[], Any]) -> Any:
        loader = get_train_dataloader()
        if self._has_begun or self._trainer.args.device.type not in ("cpu", "cuda"):
            return loader
        self._loader = wrapper = resumable(loader)
        self._length = len(loader) if transformers.trainer.has_length(loader) else None

        def iterate() -> Iterator[Any]:
            self._restore()
            return iter(wrapper)

        return _LoaderProxy(loader, iterate)

    def _skip(self, skip_first_batches: Callable[..., Any], loader: Any, count: int) -> Any:
        if type(loader) is not _LoaderProxy:
            return skip_first_batches(loader, count)
        self._trainer_has_skipped = False
        return loader

    def _choose_start(
        self, init_training_state: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Return the epoch to start in, and the number of its batches that are done."""
        epoch, batches = init_training_state(*args, **kwargs)
        trainer, saved = self._trainer, self._saved
        state = trainer.state
        if saved is None:
            return epoch, batches
        if "epoch" in saved:
            epoch, batches = saved["epoch"], saved["batches"]
        elif not self._is_sized and state.epoch:
            # For a stream, the fraction of `state.epoch` is relative to the whole training.
            all_batches = state.max_steps * trainer.args.gradient_accumulation_steps
            epoch = int(state.epoch)
            batches = round((state.epoch - epoch) * all_batches)
        # A stop that the script requested may be only a pause, so a new launch continues.
        stays_stopped = is_this_run(saved.get("run")) or hugging_face_state.has_stopped_early(
            trainer, saved.get("callbacks", {})
        )
        is_stopped = bool(saved.get("should_stop")) and stays_stopped
        self._is_over = is_stopped or state.global_step >= state.max_steps
        self._epoch, self._batches = epoch, batches
        self._has_epoch_ended = saved.get("has_epoch_ended", False)
        if self._has_epoch_ended and self._is_over:
            return state.num_train_epochs, 0
        if self._has_epoch_ended and saved.get("is_used_up"):
            return epoch + 1, 0
        if trainer.args.ignore_data_skip and self._is_sized and is_this_run(saved.get("run")):
            self._while_resuming.replace(trainer.args, "ignore_data_skip", False)
        elif trainer.args.ignore_data_skip and not saved.get("is_used_up"):
            self._batches = batches = 0
            self._saved = {name: part for name, part in saved.items() if name != "data"}
            if is_this_run(saved.get("run")):
                reason = "the data stream has begun again, as ignore_data_skip=True asks"
                self._resumption.report_inexact(reason, on_every_rank=True)
        self._rejoins_epoch = True
        self._trainer_has_skipped = batches > 0  # until the trainer calls `_skip` to do it
        return epoch, batches

    def _follow_trainers_start(self, saved: Mapping[str, Any]) -> None:
        """Predict where an early release will start. Use the saved position only if it matches."""
        args, state = self._trainer.args, self._trainer.state
        accumulation, steps_in_epoch = args.gradient_accumulation_steps, state.max_steps
        if self._length:
            steps_in_epoch = math.ceil(self._length / accumulation)
        epoch, steps = divmod(state.global_step, steps_in_epoch)
        batches = 0 if args.ignore_data_skip else steps * accumulation
        if saved.get("is_used_up") and (epoch, batches) == (saved["epoch"] + 1, 0):
            self._epoch = epoch - 1
            return
        if "epoch" in saved and (epoch, batches) != (saved["epoch"], saved["batches"]):
            self._saved = _without_position(saved)
            reason = "this release of transformers cannot resume at the right batch. Upgrade it"
            self._resumption.report_inexact(reason, on_every_rank=True)
        self._rejoins_epoch = "epoch" in saved or batches > 0
        self._epoch, self._batches = epoch - (not self._rejoins_epoch), batches
        self._trainer_has_skipped = batches > 0

    def _fetch_step(self, get_batch_samples: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._restore()
        if self._is_over:  # The trainer would make one more step before it looked at the limit.
            return [], None
        if not self._is_used_up():
            self._resumption.commit(self._trainer.state.global_step, self._objects)
        fetched = get_batch_samples(*args, **kwargs)
        self._batches += len(fetched[0])
        return fetched

    def _end_step_before(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._resumption.end_step(self._trainer.state.global_step)
        return evaluate(*args, **kwargs)

    def _save_if_good(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._resumption.before_own_save(self._trainer.state.global_step)
        return save(*args, **kwargs)

    def _save_in_checkpoint(self, save_rng_state: Callable[[str], None], folder: str) -> None:
        state = self._state_dict()
        if self._weights:
            state["changed_base_weights"] = self._weights.changed_base_weights()
        hugging_face_state.save_with_generators(self._trainer, save_rng_state, folder, state)

    def _end_training(self, finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._unsaved.watch_attributes()
        self._restore()
        self._resumption.commit_the_end(self._trainer.state.global_step, self._objects)
        call = inspect.signature(finalize).bind(*args, **kwargs)
        if "start_time" in call.arguments:  # Report the speed over all rounds, like the mean loss.
            call.arguments["start_time"] -= self._earlier_seconds
        return finalize(*call.args, **call.kwargs)

    # Saving and restoring.

    @property
    def _optimization(self) -> dict[str, Any]:
        return {"the optimizer": self._trainer.optimizer, "scheduler": self._trainer.lr_scheduler}

    def _objects(self) -> dict[str, Any]:
        trainer = self._trainer
        objects = {
            "model": self._weights or trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "progress": self._progress,
        }
        return {name: obj for name, obj in objects.items() if obj is not None}

    def _state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "run": run_id(),
            "script": os.path.basename(sys.argv[0]),
            "hyperparameters": self._resumption.hyperparameters.record,
            "layout": self._layout,
            "epoch": self._epoch,
            "batches": self._batches,
            "is_used_up": self._is_used_up() or trainer.control.should_epoch_stop,
            "has_epoch_ended": self._has_epoch_ended,
            "should_stop": trainer.control.should_training_stop,
            "seconds": self._earlier_seconds + time.time() - self._began,
            "epoch_generators": self._epoch_generators,
            **self._unsaved.state_dict(),
        }
        return state if self._loader is None else state | {"data": self._loader.state_dict()}

    @property
    def _layout(self) -> list[int]:
        """A saved data position is valid only while these settings stay the same."""
        args = self._trainer.args
        return [args.world_size, args.train_batch_size, args.gradient_accumulation_steps]

    def _refuse_another_scripts_state(self, saved: Mapping[str, Any]) -> None:
        """Raise if another script saved in the default `output_dir`, which all scripts share."""
        script = os.path.basename(sys.argv[0])
        is_shared = self._trainer.args.output_dir == _DEFAULT_FOLDER
        if is_shared and saved.get("script", script) != script:
            raise MismatchError(
                f"{_DEFAULT_FOLDER} has a training of {saved['script']}. Give {script} an "
                "output_dir of its own."
            )

    def _drop_position_if_resized(self, saved: Mapping[str, Any]) -> None:
        if (layout := saved["layout"]) != self._layout:
            # If the global batch size is unchanged, the trainer finds the position itself.
            if layout[0] != self._layout[0] and math.prod(layout) != math.prod(self._layout):
                self._resumption.reset_data(saved_by=layout[0])
            self._saved = _without_position(saved)

    @property
    def _is_sized(self) -> bool:
        return self._loader is None or self._length is not None

    @property
    def _needs_batches(self) -> bool:
        is_used_up = (self._saved or {}).get("is_used_up")
        return self._rejoins_epoch and not (self._is_over or is_used_up)

    def _is_used_up(self) -> bool:
        """Whether the epoch has no batch left. For a stream, accelerate knows, as it prefetches."""
        if self._loader is None:
            return False
        if self._loader.is_exhausted:
            return True
        if self._length is not None:
            return self._batches >= self._length
        return bool(self._batches and getattr(self._loader.loader, "end_of_dataloader", False))

    def _load_snapshot(self) -> None:
        if self._resumption.tensors:
            self._resumption.load(self._objects())
            # `_saved` came from the snapshot's structure, and so has no tensors yet.
            saved = self._saved or {}
            self._saved = {name: self._progress.loaded[name] for name in saved}

    def _restore(self) -> None:
        """Finish resuming, at the point in the loop where the state was saved. Runs only once."""
        if self._saved is None:
            return
        if self._has_start_hooks():
            self._load_again()
        saved = self._saved
        self._resumption.hyperparameters.settle(saved.get("hyperparameters"), self._optimization)
        if self._loader is not None and not self._trainer_has_skipped:
            self._seek_in_data(self._loader)
        self._unsaved.load_state_dict(saved, is_same_run=is_this_run(saved.get("run")))
        self._earlier_seconds, self._began = saved.get("seconds", 0.0), time.time()
        self._report_gaps(saved)
        self._while_resuming.close()
        self._saved = None
        if self._resumption.path:
            self._load_generators(self._resumption.path)
        self._resumption.end_loading()

    def _seek_in_data(self, loader: ResumableLoader) -> None:
        if not self._needs_batches:
            loader.finish_pass()
            if self._rejoins_epoch:
                loader.hold()
                self._trainer.control.should_epoch_stop = not self._is_over
        elif not loader.replay(self._on_any_rank):
            self._resumption.report_inexact(OTHER_BATCHES)

    def _on_any_rank(self, is_true: bool) -> bool:
        vote = torch.tensor(float(is_true), device=self._trainer.args.device)
        return bool(self._trainer.accelerator.reduce(vote, "sum"))

    def _has_start_hooks(self) -> bool:
        """Whether the script has start hooks, which run again and may change restored state."""
        return any(
            getattr(type(callback), hook, None) is not getattr(TrainerCallback, hook)
            for callback in hugging_face_state.scripts_callbacks(self._trainer)
            for hook in ("on_train_begin", "on_epoch_begin")
        )

    def _load_again(self) -> None:
        trainer, path = self._trainer, self._resumption.path
        self._load_snapshot()
        has_run_them = self._rejoins_epoch or is_this_run((self._saved or {}).get("run"))
        if path and has_run_them and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            trainer._load_from_checkpoint(path)
            trainer._load_optimizer_and_scheduler(path)

    def _report_gaps(self, saved: Mapping[str, Any]) -> None:
        lacks = [f"the trainer's {name}" for name in saved.get("left_out", ())]
        if changed := saved.get("changed_base_weights"):
            lacks.append(f"the changes to {len(changed)} frozen weights, such as {changed[0]}")
        if lacks:
            self._resumption.report_inexact(f"the checkpoint lacks {' and '.join(lacks)}")


def _without_position(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the parts of the saved state that hold even if its position in the data does not."""
    of_the_run = ("run", "script", "should_stop", "seconds")
    of_the_trainer = ("settings", "counters", "callbacks", "hyperparameters")
    return {name: saved[name] for name in (*of_the_run, *of_the_trainer) if name in saved}


class _LoaderProxy:
    """A proxy for the trainer's data loader that overrides only iteration."""

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        vars(self).update(_loader=loader, _iterate=iterate)

    def __iter__(self) -> Any:
        return self._iterate()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._loader, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._loader.__class__
