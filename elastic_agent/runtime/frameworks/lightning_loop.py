"""Makes Lightning's fit loop resume exactly from a snapshot or a checkpoint.

Lightning's own mid-epoch restart skips hooks, validations and scheduler steps, so it is switched
off. Instead, the epoch starts as usual, the saved state is loaded over the effects of its hooks,
and the loop then does the work that remained at the time of the save.

The `lightning_*` modules use Lightning's private loop classes. The tests compare resumed runs with
undisturbed runs, and so fail when a release changes those classes.
"""

import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from elastic_agent.runtime.frameworks import lightning_state
from elastic_agent.runtime.frameworks.framework_checkpoints import is_same
from elastic_agent.runtime.frameworks.lightning_data import TrainingData
from elastic_agent.runtime.frameworks.lightning_package import package_module, package_of
from elastic_agent.runtime.frameworks.patching import Patches, do_nothing, replaced
from elastic_agent.runtime.frameworks.replay import draws
from elastic_agent.runtime.frameworks.resumption import OTHER_BATCHES, Resumption
from elastic_agent.runtime.run import is_this_run, run_id


class Stage(enum.Enum):
    """Where in the loop the state was saved. Snapshots use only the first and last stages."""

    BEFORE_BATCH = enum.auto()
    BATCH_END = enum.auto()  # in `on_train_batch_end`
    VALIDATION = enum.auto()  # before its last batch was done
    VALIDATION_END = enum.auto()
    EPOCH_END = enum.auto()  # in `on_train_epoch_end`
    AFTER_EPOCH = enum.auto()


class ResumableLoop:
    def __init__(
        self,
        trainer: Any,
        resumption: Resumption,
        patches: Patches,
        *,
        begin_checks: Callable[[], None],
        commit: Callable[[], None],
        commit_the_end: Callable[[], None],
    ) -> None:
        """`begin_checks` is called before each batch, and `commit` before each step's first."""
        self._trainer, self._resumption, self._patches = trainer, resumption, patches
        self._begin_checks = begin_checks
        self._commit, self._commit_the_end = commit, commit_the_end
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data = TrainingData(trainer, patches)
        self._saved: Mapping[str, Any] | None = None
        self._epoch_start: dict[str, Any] = {}  # the state from before the epoch's start hooks
        self._committed = -1
        self.has_begun = self.is_running = False
        patches.wrap(self._fit_loop, "run", self._run)
        patches.wrap(self._fit_loop, "on_run_start", self._start_training)
        patches.wrap(self._fit_loop, "on_advance_start", self._start_epoch)
        patches.wrap(self._fit_loop, "on_run_end", self._end_training)
        patches.wrap(self._epoch_loop, "advance", self._run_batch)
        patches.wrap(self._epoch_loop, "on_advance_end", self._end_batch)
        patches.wrap(trainer._checkpoint_connector, "restore_optimizers", self._load_optimizers)
        patches.wrap(trainer.strategy, "setup_optimizers", self._make_optimizers)

    @property
    def is_accumulating(self) -> bool:
        is_automatic = self._trainer.lightning_module.automatic_optimization
        return bool(is_automatic and self._epoch_loop._should_accumulate())

    @property
    def _optimization(self) -> dict[str, Any]:
        optimizers, configs = self._trainer.optimizers, self._trainer.lr_scheduler_configs
        return {
            **{f"optimizer {number}": one for number, one in enumerate(optimizers)},
            **{f"scheduler {number}": one.scheduler for number, one in enumerate(configs)},
        }

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's part of what Lightning's checkpoint lacks."""
        batches = self._epoch_loop.batch_progress
        is_in_a_step = batches.current.ready > batches.current.processed
        return {
            "run": run_id(),
            "hyperparameters": self._resumption.hyperparameters.record,
            "is_validating": self._trainer.validating,
            "should_stop": self._trainer.should_stop,
            "generators": draws.global_states(),
            **self._epoch_start,
            "data": self._data.state_dict(repeats_last=is_in_a_step),
            **self._unsaved.state_dict(),
        }

    def load_state_dict(
        self, saved: Mapping[str, Any], path: str, reload: Callable[[], None]
    ) -> None:
        """Call this when Lightning is about to load the checkpoint at `path`.

        Any part of `saved` may be missing. `reload` has Lightning load the checkpoint again.
        """
        self._saved, self._path, self._reload = saved, path, reload

    # Wrappers of Lightning's methods.

    def _make_optimizers(self, setup_optimizers: Callable[[Any], None], trainer: Any) -> None:
        setup_optimizers(trainer)
        self._resumption.hyperparameters.note_launch(self._optimization)

    def _load_optimizers(self, restore_optimizers: Callable[[], None]) -> None:
        groups = (self._saved or {}).get("parameter_groups", [])
        lightning_state.add_parameter_groups(self._trainer, groups)
        restore_optimizers()

    def _run(self, run: Callable[[], None]) -> None:
        self.has_begun = True
        self._unsaved = lightning_state.UnsavedState(self._trainer)
        self._save_after_the_modules_hook()
        try:
            if self._saved is None or not self._resume(self._saved):
                self._resumption.end_loading()
                run()
            elif self._fit_loop.done:
                self._fit_loop.on_run_end()
            else:
                with replaced(self._fit_loop, "on_run_start", do_nothing):
                    run()
        finally:
            self._saved = None

    def _start_training(self, on_run_start: Callable[[], None]) -> None:
        on_run_start()
        self._unsaved.watch_attributes()
        self.is_running = self._saved is None

    def _start_epoch(self, on_advance_start: Callable[[], None]) -> None:
        # Reload the loaders before the generators are saved, because a resumed epoch never does.
        self._fit_loop.setup_data()
        self._epoch_start = {
            "epoch_generators": draws.global_states(),
            "epoch_group_counts": [len(each.param_groups) for each in self._trainer.optimizers],
        }
        on_advance_start()
        self._unsaved.begin_batches()

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        step = self._trainer.global_step
        batches = self._epoch_loop.batch_progress.current.ready
        self._begin_checks()
        # Skip step 0: a script's `on_save_checkpoint` may assume that a step has run.
        if step > max(self._committed, 0) and not (batches and self.is_accumulating):
            self._committed = step
            self._commit()
        advance(fetcher)

    def _end_batch(self, on_advance_end: Callable[..., None], *args: Any) -> None:
        """Validation comes next."""
        self._resumption.end_step(self._trainer.global_step)
        on_advance_end(*args)

    def _end_training(self, on_run_end: Callable[[], None]) -> None:
        if self._trainer.global_step and not self.is_accumulating:
            self._commit_the_end()
        on_run_end()
        self.is_running = False

    def _save_after_the_modules_hook(self) -> None:
        """Postpone saves until the module's `on_train_batch_end` has run, to include its work."""
        trainer, postponed = self._trainer, list[Callable[[], None]]()
        base = package_of(trainer).LightningModule
        if type(trainer.lightning_module).on_train_batch_end is base.on_train_batch_end:
            return

        def postpone(hook: Callable[..., None], *args: Any) -> None:
            postponed.append(partial(hook, *args))

        def save_and_end_batch(on_batch_end: Callable[[], None]) -> None:
            while postponed:
                with replaced(trainer.lightning_module, "_current_fx_name", "on_train_batch_end"):
                    postponed.pop(0)()
            on_batch_end()

        for callback in trainer.checkpoint_callbacks:
            self._patches.wrap(callback, "on_train_batch_end", postpone)
        self._patches.wrap(trainer._logger_connector, "on_batch_end", save_and_end_batch)

    # Resuming.

    def _resume(self, saved: Mapping[str, Any]) -> bool:
        """Start the training, and finish the saved epoch. Return False if there was none."""
        trainer, fit_loop = self._trainer, self._fit_loop
        own_loader_states = fit_loop._combined_loader_states_to_load
        stage = self._stage(saved)
        has_ended = stage in (Stage.EPOCH_END, Stage.AFTER_EPOCH)
        epoch = fit_loop.epoch_progress.current.processed - has_ended
        self._leave_restart_mode(begun=max(epoch, 0), processed=max(epoch, 0), stage=stage)
        if epoch < 0 or trainer.limit_train_batches == 0:
            self._saved = None
            return False

        batches = self._epoch_loop.batch_progress.current.ready
        self._data.set_up(saved.get("data"), own_loader_states, batches)
        if not fit_loop.max_batches or fit_loop._combined_loader is None:
            return False
        # A stop that the script requested may be only a pause, so a new launch continues.
        stays_stopped = is_this_run(saved.get("run")) or lightning_state.has_stopped_early(trainer)
        trainer.should_stop |= bool(saved.get("should_stop") and stays_stopped)
        has_batches_left = not (
            self._epoch_loop._num_ready_batches_reached()
            or batches > fit_loop.max_batches
            or saved.get("data", {}).get("is_used_up")
        )
        with replaced(fit_loop.epoch_progress.current, "processed", epoch + has_ended):
            is_stopped = trainer.should_stop and fit_loop._can_stop_early
        at_limit = 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= epoch
        is_over = is_stopped or at_limit
        if has_ended and has_batches_left and not is_over:
            stage = Stage.BEFORE_BATCH  # A limit ended the epoch early, and has been raised.
        needs_batches = has_batches_left and not is_over
        self._data.load(is_finished=not needs_batches)
        self._report_gaps(saved, needs_batches)

        if stage in (Stage.EPOCH_END, Stage.AFTER_EPOCH):
            self._resume_after_epoch(saved, stage, epoch)
        else:
            self._resume_in_epoch(saved, stage, epoch, needs_batches)
        return True

    def _stage(self, saved: Mapping[str, Any]) -> Stage:
        epochs = self._fit_loop.epoch_progress.current
        batches = self._epoch_loop.batch_progress.current
        validation = self._epoch_loop.val_loop.batch_progress.current
        if epochs.processed > epochs.completed:
            return Stage.EPOCH_END
        if epochs.started <= epochs.processed:
            return Stage.AFTER_EPOCH
        if batches.processed > batches.completed:
            return Stage.BATCH_END
        if saved.get("is_validating", batches.ready == batches.completed > 0):
            is_done = validation.ready == validation.completed
            return Stage.VALIDATION_END if is_done else Stage.VALIDATION
        return Stage.BEFORE_BATCH

    def _leave_restart_mode(self, *, begun: int, processed: int, stage: Stage) -> None:
        """Set the loaded progress counters to their values in a loop that never stopped."""
        fit_loop, epoch_loop = self._fit_loop, self._epoch_loop
        optimizations = epoch_loop.automatic_optimization, epoch_loop.manual_optimization
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop, *optimizations):
            loop.on_iteration_done()
        fit_loop._combined_loader_states_to_load = []
        for epochs in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
            epochs.ready = epochs.started = begun
            epochs.processed = epochs.completed = processed
        batches = epoch_loop.batch_progress
        if stage is Stage.BATCH_END:
            batches.increment_completed()
        elif batches.current.ready > batches.current.processed:  # The unfinished step runs again.
            batches.total.ready -= 1
            batches.is_last_batch = False
            batches.reset_on_restart()
            batches.total.started = batches.total.ready

    def _report_gaps(self, saved: Mapping[str, Any], needs_batches: bool) -> None:
        left_out = set(saved.get("left_out", ()))
        if not is_this_run(saved.get("run")):
            left_out.discard("attributes")
        is_in_an_epoch = needs_batches and self._epoch_loop.batch_idx >= 0
        if is_in_an_epoch and "resized_from" in saved:
            self._resumption.reset_data(saved_by=saved["resized_from"])
        if left_out:
            self._resumption.report_inexact(
                f"the checkpoint could not hold the trainer's {', '.join(sorted(left_out))}"
            )
        elif is_in_an_epoch and "data" not in saved:
            self._resumption.report_inexact(
                "the checkpoint is from the middle of an epoch, and lacks these ranks' random "
                "generators. The batches that are done are skipped, but their order may differ",
                on_every_rank=True,
            )

    def _resume_after_epoch(self, saved: Mapping[str, Any], stage: Stage, epoch: int) -> None:
        fit_loop, epoch_loop = self._fit_loop, self._epoch_loop
        self._leave_restart_mode(begun=epoch + 1, processed=epoch + 1, stage=stage)
        fit_loop.reset()
        fit_loop.on_run_start()
        if self._needs_reload(is_in_an_epoch=False, saved=saved):
            self._reload()
            self._leave_restart_mode(begun=epoch + 1, processed=epoch + 1, stage=stage)
        self._data.finish_pass()
        self._restore_the_rest(saved)
        if stage is Stage.AFTER_EPOCH:
            return
        # Do the rest of `on_advance_end`, in which the epoch does not count as completed yet.
        with replaced(fit_loop.epoch_progress.current, "completed", epoch):
            connector = self._trainer._logger_connector
            connector.epoch_end_reached()
            connector.on_epoch_end()
            if epoch_loop._num_ready_batches_reached() and "metrics" in saved:
                epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            last_step = epoch_loop._batches_that_stepped - 1
            with replaced(epoch_loop, "_batches_that_stepped", last_step):
                connector.update_train_epoch_metrics()

    def _resume_in_epoch(
        self, saved: Mapping[str, Any], stage: Stage, epoch: int, needs_batches: bool
    ) -> None:
        trainer, fit_loop, epoch_loop = self._trainer, self._fit_loop, self._epoch_loop
        fit_loop.reset()
        fit_loop.on_run_start()
        needs_reload = self._needs_reload(is_in_an_epoch=True, saved=saved)
        if needs_reload:  # Drop the groups that the epoch's start hook is about to add again.
            counts = saved.get("epoch_group_counts", ())
            for optimizer, count in zip(trainer.optimizers, counts, strict=False):
                del optimizer.param_groups[count:]
        draws.set_global_states(saved.get("epoch_generators", {}))
        fit_loop.on_advance_start()
        if needs_reload:
            self._reload()
            self._leave_restart_mode(begun=epoch + 1, processed=epoch, stage=stage)

        def rejoin(fetcher: Any) -> None:
            fetcher._start_profiler = epoch_loop._on_before_fetch
            fetcher._stop_profiler = epoch_loop._on_after_fetch
            if not needs_batches:
                self._data.finish_pass()
                fetcher.done = True
            elif not self._data.replay():
                self._resumption.report_inexact(OTHER_BATCHES)
            self._unsaved.load_epoch_totals(saved)
            self._restore_the_rest(saved)
            self._finish_batch(stage, fetcher, has_metrics="metrics" in saved)

        with Patches() as patches:
            patches.replace(epoch_loop, "reset", do_nothing)
            patches.replace(epoch_loop, "on_run_start", rejoin)
            fit_loop.advance()
        fit_loop.on_advance_end()

    def _needs_reload(self, *, is_in_an_epoch: bool, saved: Mapping[str, Any]) -> bool:
        if self._resumption.tensors and self._trainer.world_size > 1:
            return True  # DDP's constructor has given every rank the buffers of rank 0.
        has_run_them = is_in_an_epoch or is_this_run(saved.get("run"))
        return has_run_them and lightning_state.has_start_hooks(self._trainer)

    def _restore_the_rest(self, saved: Mapping[str, Any]) -> None:
        trainer = self._trainer
        self._resumption.hyperparameters.settle(saved.get("hyperparameters"), self._optimization)
        self._unsaved.load_state_dict(saved, is_same_run=is_this_run(saved.get("run")))
        for callback in trainer.checkpoint_callbacks:  # A checkpoint cannot record its own save.
            paths = (getattr(callback, f"{kind}_model_path", "") for kind in ("best", "last"))
            if any(path and is_same(self._path, path) for path in paths):
                callback._last_global_step_saved = trainer.global_step
        draws.set_global_states(saved.get("generators", {}))
        self._resumption.end_loading()
        self.is_running = True

    def _finish_batch(self, stage: Stage, fetcher: Any, *, has_metrics: bool) -> None:
        """Do the work that Lightning does between `stage` and the next batch."""
        trainer, epoch_loop = self._trainer, self._epoch_loop
        connector, batches = trainer._logger_connector, epoch_loop.batch_progress.current.ready
        connector._first_loop_iter = batches == 1 if batches else None
        if stage is Stage.BEFORE_BATCH:
            return
        with Patches() as patches:
            if stage is Stage.BATCH_END:
                connector.on_batch_end()
                connector.update_train_step_metrics()
            elif stage is Stage.VALIDATION_END:
                call = package_module(trainer, "trainer.call")
                trainer.validating = True
                call._call_lightning_module_hook(trainer, "on_validation_end")
                trainer.training = True
                patches.replace(epoch_loop, "_skip_next_val", True)
            if not has_metrics:  # `ReduceLROnPlateau` would fail without the metrics.
                patches.replace(epoch_loop, "update_lr_schedulers", do_nothing)
            epoch_loop.on_advance_end(fetcher)
