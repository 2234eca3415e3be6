"""The state of a Lightning module and its callbacks that Lightning's checkpoints lack."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from elastic_agent.runtime.frameworks.attributes import ChangedAttributes, ModuleSettings, by_name
from elastic_agent.runtime.frameworks.lightning_package import package_module, package_of

_PACKAGES = ("lightning", "pytorch_lightning")
_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


class UnsavedState:
    """Metrics, model settings and attributes. Create this before `on_train_start`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        self._settings = ModuleSettings(module)
        metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        metrics = {path: m for path, m in module.named_modules() if isinstance(m, metric_class)}
        self._torchmetrics = ChangedAttributes(metrics)
        self._owners: dict[str, Any] = {"module": module}
        base = package_of(trainer).Callback
        for name, callback in by_name(trainer.callbacks).items():
            is_built_in = type(callback).__module__.partition(".")[0] in _PACKAGES
            # A callback with its own `state_dict` is saved by Lightning.
            if type(callback).state_dict is base.state_dict and not is_built_in:
                self._owners[name] = callback
        self._attributes = self._in_this_epoch = ChangedAttributes({})

    def watch_attributes(self) -> None:
        """Call this after `on_train_start`, whose changes are not saved: each round redoes them."""
        self._attributes = ChangedAttributes(self._owners)

    def begin_batches(self) -> None:
        self._in_this_epoch = ChangedAttributes(self._owners)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        return {
            "settings": self._settings.state_dict(modes if trainer.validating else None),
            "torchmetrics": self._torchmetrics.state_dict(),
            "metrics": _metrics_state(trainer),
            "attributes": self._attributes.state_dict(),
            "epoch_totals": self._in_this_epoch.state_dict(self._totals_for_the_epochs_end()),
            "parameter_groups": parameter_groups(trainer),
            "last_saves": [
                getattr(callback, "_last_global_step_saved", 0)
                for callback in trainer.checkpoint_callbacks
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any], *, is_same_run: bool) -> None:
        """Only a restart restores attributes. A new launch keeps those that its script has set."""
        if "settings" in saved:
            self._settings.load_state_dict(saved["settings"])
        self._torchmetrics.load_state_dict(saved.get("torchmetrics", {}))
        if "metrics" in saved:
            _load_metrics(self._trainer, saved["metrics"])
        if is_same_run:
            self._attributes.load_state_dict(saved.get("attributes", {}))
        callbacks = self._trainer.checkpoint_callbacks
        for callback, step in zip(callbacks, saved.get("last_saves", ()), strict=False):
            callback._last_global_step_saved = step

    def load_epoch_totals(self, saved: Mapping[str, Any]) -> None:
        """Call this after `begin_batches` when an epoch resumes, also in a new launch."""
        self._in_this_epoch.load_state_dict(saved.get("epoch_totals", {}))

    def _totals_for_the_epochs_end(self) -> set[tuple[str, str]]:
        """Return the attributes that batches change and `on_train_epoch_end` reads, like losses."""

        def names_used_by(owner: object) -> tuple[str, ...]:
            hook = getattr(type(owner), "on_train_epoch_end", None)
            return hook.__code__.co_names if hook and hasattr(hook, "__code__") else ()

        changed = self._in_this_epoch.changed()
        return {key for key in changed if key[1] in names_used_by(self._owners[key[0]])}


def parameter_groups(trainer: Any) -> list[list[list[int]]]:
    """For each group of each optimizer, return its parameters' indices in the module, or -1."""
    places = {id(p): place for place, p in enumerate(trainer.lightning_module.parameters())}
    return [
        [[places.get(id(p), -1) for p in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


def add_parameter_groups(trainer: Any, saved: list[list[list[int]]]) -> None:
    """Add the groups that hooks have added, without which an optimizer's state cannot be loaded."""
    parameters = list(trainer.lightning_module.parameters())
    for optimizer, groups in zip(trainer.optimizers, saved, strict=False):
        present = optimizer.param_groups
        is_known = all(0 <= place < len(parameters) for places in groups for place in places)
        if is_known and len(groups) > len(present):  # Loading sets the hyperparameters later.
            present[:] = [
                present[0] | {"params": [parameters[place] for place in places]}
                for places in groups
            ]


def has_start_hooks(trainer: Any) -> bool:
    """Whether a hook may change saved state when the training or an epoch starts."""
    package = package_of(trainer)
    harmless = ("Checkpoint", "ProgressBar", "Timer", "LearningRateMonitor")
    harmless_kinds = tuple(getattr(package.callbacks, name) for name in harmless)
    owners = [(trainer.lightning_module, package.LightningModule)] + [
        (callback, package.Callback)
        for callback in trainer.callbacks
        if not isinstance(callback, harmless_kinds)
    ]
    return any(
        getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
        for owner, base in owners
        for hook in ("on_train_start", "on_train_epoch_start")
    )


def has_stopped_early(trainer: Any) -> bool:
    def has_stopped(callback: Any) -> bool:
        reason = getattr(callback, "stopping_reason", None)  # from Lightning 2.6 on
        if reason is not None:
            return bool(reason.value)
        return bool(callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1))

    return any(map(has_stopped, trainer.early_stopping_callbacks))


def _metrics_state(trainer: Any) -> dict[str, Any]:
    """Return what `self.log` has gathered. Schedulers, early stopping and saves depend on it."""
    connector = trainer._logger_connector
    results = trainer.fit_loop.epoch_loop._results
    return {
        "latest": {name: _detached(getattr(connector, name)) for name in _LATEST},
        "results": {
            key: _describe_result(result)
            for key, result in results.items()
            # A process group cannot be saved, so such a metric covers only the rest of the epoch.
            if result.meta.sync.group is None and (result.is_tensor or result.meta.metric_attribute)
        },
    }


def _load_metrics(trainer: Any, state: Mapping[str, Any]) -> None:
    for name, values in state["latest"].items():
        getattr(trainer._logger_connector, name).update(values)
    for key, saved in state["results"].items():
        trainer.fit_loop.epoch_loop._results[key] = _rebuild_result(trainer, saved)


def _describe_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    sums = {name: vars(result)[name] for name in _SUMS if name in vars(result)}
    if not result.is_tensor:  # A torchmetrics object has the sums, and is saved with the module.
        del sums["value"]
    return {
        "options": {name: getattr(meta, name) for name in (*_OPTIONS, "enable_graph")},
        "metric_attribute": meta.metric_attribute,
        "reduction": meta.reduce_fx.__name__,
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "sums": _detached(sums),
    }


def _rebuild_result(trainer: Any, saved: Mapping[str, Any]) -> Any:
    """Recreate a logged metric. Lightning rejects the next `log` unless its options match."""
    classes = package_module(trainer, "trainer.connectors.logger_connector.result")
    meta = classes._Metadata(
        **saved["options"], reduce_fx=saved["reduction"], metric_attribute=saved["metric_attribute"]
    )
    meta.sync = classes._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = classes._ResultMetric(meta, saved["is_tensor"]).to(trainer.strategy.root_device)
    vars(result).update(saved["sums"])
    if not saved["is_tensor"]:
        result.value = trainer.lightning_module.get_submodule(saved["metric_attribute"])
    return result


def _detached(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v.detach() if torch.is_tensor(v) else v for name, v in values.items()}
