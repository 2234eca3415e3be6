"""What `self.log` has gathered, which Lightning does not save.

Schedulers, early stopping and `ModelCheckpoint` decide by these values.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from elastic_agent.runtime.frameworks.lightning_package import package_module

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


def torchmetrics_in(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {path: inner for path, inner in module.named_modules() if isinstance(inner, kind)}


def state_dict(trainer: Any) -> dict[str, Any]:
    connector = trainer._logger_connector
    results = trainer.fit_loop.epoch_loop._results
    return {
        "latest": {name: _detached(getattr(connector, name)) for name in _LATEST},
        "results": {
            key: _describe(result)
            for key, result in results.items()
            # A group cannot be saved, so such a value is averaged over the rest of the epoch.
            if result.meta.sync.group is None and (result.is_tensor or result.meta.metric_attribute)
        },
    }


def load_state_dict(trainer: Any, state: Mapping[str, Any]) -> None:
    for name, values in state["latest"].items():
        getattr(trainer._logger_connector, name).update(values)
    for key, saved in state["results"].items():
        trainer.fit_loop.epoch_loop._results[key] = _rebuild(trainer, saved)


def _describe(result: Any) -> dict[str, Any]:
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


def _rebuild(trainer: Any, saved: Mapping[str, Any]) -> Any:
    """Lightning refuses the next `log` of this name unless the options here equal that call's."""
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
