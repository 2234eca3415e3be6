"""Saves and loads the state of a Hugging Face trainer that its own checkpoints lack."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers.trainer
from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState

from elastic_agent.runtime.checkpoints.access import exists
from elastic_agent.runtime.checkpoints.tensors import is_dense
from elastic_agent.runtime.frameworks.attributes import ChangedAttributes, ModuleSettings, by_name
from elastic_agent.runtime.frameworks.framework_checkpoints import OUR_KEY
from elastic_agent.runtime.frameworks.portable import from_portable, to_portable
from elastic_agent.runtime.state import sharding

# The trainer's attributes for the average loss. Early releases keep the sum in a local variable.
_LOSS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def save_with_generators(
    trainer: Any, save_rng_state: Callable[[str], None], folder: str, state: Mapping[str, Any]
) -> None:
    """Save `state` under an extra key in this rank's RNG file. The trainer ignores that key.

    The file is written only once, so that a complete checkpoint never lacks our state.
    """
    name = _generators_file(trainer)
    with tempfile.TemporaryDirectory() as scratch:
        save_rng_state(scratch)
        generators = torch.load(os.path.join(scratch, name), weights_only=False)
    os.makedirs(folder, exist_ok=True)
    torch.save(generators | {OUR_KEY: to_portable(state)}, os.path.join(folder, name))


def read_loop_state(trainer: Any, folder: str) -> dict[str, Any]:
    """Return our state from a checkpoint, or an empty dict if an unprepared trainer saved it.

    If the world size has changed, all ranks read rank 0's state, so that they agree on early stops.
    """
    own = _read(os.path.join(folder, _generators_file(trainer)))
    if not own or own["layout"][0] != trainer.args.world_size:
        own = _read(f"{folder}/rng_state_0.pth") or _read(f"{folder}/rng_state.pth")
    return dict(from_portable(own, trainer.args.device))


def _read(path: str) -> Any:
    if not exists(path):
        return {}
    with transformers.trainer.safe_globals():
        return torch.load(path, weights_only=True).get(OUR_KEY, {})


def _generators_file(trainer: Any) -> str:
    args = trainer.args
    return f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"


class UnsavedState:
    """Counters, model settings and callbacks. Create this before the script's `on_train_begin`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._settings = trainer, ModuleSettings(trainer.model)
        has_loss = hasattr(trainer, "_tr_loss")
        self._counters = ChangedAttributes(
            {"trainer": trainer} if has_loss else {}, always=[("trainer", name) for name in _LOSS]
        )
        self._attributes, self._is_watching = ChangedAttributes({}), False

    def watch_attributes(self) -> None:
        """Call this after the script's `on_train_begin`. Only the first call counts."""
        if not self._is_watching:
            callbacks = by_name(scripts_callbacks(self._trainer))
            owners = {key: c for key, c in callbacks.items() if not isinstance(c, ExportableState)}
            self._attributes, self._is_watching = ChangedAttributes(owners), True

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._settings.state_dict(),
            "counters": self._counters.state_dict(),
            "attributes": self._attributes.state_dict(),
            "callbacks": callback_states(self._trainer),
        }

    def load_state_dict(self, saved: Mapping[str, Any], *, is_same_run: bool) -> None:
        """Only a restart restores callback attributes. A new launch keeps its script's values."""
        if "settings" in saved:
            self._settings.load_state_dict(saved["settings"])
        self._counters.load_state_dict(saved.get("counters", {}))
        if is_same_run:
            self._attributes.load_state_dict(saved.get("attributes", {}))
        load_callback_states(self._trainer, saved.get("callbacks", {}))


class Progress:
    """The trainer's progress in a snapshot. The trainer itself loads "state", from a file."""

    def __init__(self, trainer: Any, loop_state: Callable[[], Mapping[str, Any]]) -> None:
        self._trainer, self._loop_state = trainer, loop_state
        self.loaded: Mapping[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": json.dumps(vars(self._trainer.state), default=_as_plain_data),
            "flos": self._trainer.current_flos,
            "callbacks": callback_states(self._trainer),
            "loop": self._loop_state(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._trainer.current_flos = saved["flos"]
        load_callback_states(self._trainer, saved["callbacks"])
        self.loaded = saved.get("loop", {})


class ChangingWeights:
    """A PEFT model's state without its unchanged base weights, which snapshots can leave out.

    A frozen weight can still change, as when a callback updates an EMA adapter or merges an adapter
    into the base. An edit through `.data` shows only in the values, so their checksums are
    compared. Create this object before anything is loaded into the model.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        adapters = set(model.peft_config)
        self._sums = {
            name: _sum_of(parameter)
            for name, parameter in model.named_parameters()
            if not (parameter.requires_grad or adapters.intersection(name.split(".")))
        }

    def changed_base_weights(self) -> list[str]:
        """Return the names of the frozen weights that have changed. This waits for the GPU."""
        parameters = dict(self._model.named_parameters())
        differs = {
            name: (_sum_of(parameters[name]) != initial).any()
            for name, initial in self._sums.items()
            if name in parameters
        }
        return [name for name, has_changed in differs.items() if has_changed]

    def state_dict(self) -> dict[str, Any]:
        parameters = dict(self._model.named_parameters())
        unchanged = self._sums.keys() - self.changed_base_weights()
        left_out = {id(parameters[name]) for name in unchanged & parameters.keys()}
        return {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in self._model.state_dict(keep_vars=True).items()
            if id(value) not in left_out
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._model.load_state_dict(saved, strict=False)


def _sum_of(parameter: torch.Tensor) -> torch.Tensor:
    """Return a checksum of the bits, or the version counter of a quantized tensor subclass."""
    values = sharding.local_of(parameter).data
    if not is_dense(values):
        return torch.tensor(parameter._version)
    as_bytes = values.contiguous().view(-1).view(torch.uint8)
    is_aligned = as_bytes.numel() % 8 == 0 and as_bytes.storage_offset() % 8 == 0
    return (as_bytes.view(torch.int64) if is_aligned else as_bytes).sum()


def callback_states(trainer: Any) -> dict[str, Any]:
    return {name: callback.state()["attributes"] for name, callback in _exportable(trainer).items()}


def load_callback_states(trainer: Any, saved: Mapping[str, Any]) -> None:
    for name, callback in _exportable(trainer).items():
        for attribute, value in saved.get(name, {}).items():
            setattr(callback, attribute, value)


def scripts_callbacks(trainer: Any) -> list[Any]:
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if type(callback).__module__.partition(".")[0] not in ("transformers", "elastic_agent")
    ]


def has_stopped_early(trainer: Any, saved_callbacks: Mapping[str, Any]) -> bool:
    """Whether early stopping has triggered. A new launch with a higher patience continues."""
    return any(
        saved_callbacks.get(name, {}).get("early_stopping_patience_counter", -1)
        >= callback.early_stopping_patience
        for name, callback in _exportable(trainer).items()
        if isinstance(callback, EarlyStoppingCallback)
    )


def _exportable(trainer: Any) -> dict[str, Any]:
    found = [c for c in trainer.callback_handler.callbacks if isinstance(c, ExportableState)]
    return by_name(found)


def _as_plain_data(value: Any) -> object:
    """Convert for JSON a tensor, array or other object that the script has logged."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
