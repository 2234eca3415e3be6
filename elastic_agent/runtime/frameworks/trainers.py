"""`elastic_agent.prepare_trainer`."""

import sys
import weakref
from collections.abc import Collection
from typing import TypeVar

from elastic_agent.runtime.state.hyperparameters import Choice
from elastic_agent.runtime.state.settings import Settings

T = TypeVar("T")

_prepared: weakref.WeakSet[object] = weakref.WeakSet()


def prepare_trainer(
    trainer: T,
    *,
    overhead: float | None = 0.02,
    hyperparameters: Choice = None,
    reset: Collection[str] = (),
) -> T:
    """Make a Hugging Face, Lightning or torchtitan trainer take snapshots and resume by itself.

    Call this on every rank, before `train` or `fit`. Training then resumes from the newest complete
    state: a snapshot in the agents' memory, the save from a planned stop, or one of the trainer's
    own checkpoints, which the trainer continues to save. Under another launcher, only the state on
    disk is used. Preparing a trainer twice has no further effect.

    The state is loaded when training begins, so `train` or `fit` can raise the same errors about
    saved state as `State.restore`.

    Args:
        trainer: The framework's `Trainer`, or an instance of a subclass such as TRL's.
        overhead: The largest fraction of training time that snapshots may take, as for `State`.
        hyperparameters: `"new"` or `"saved"`, to choose between optimizer settings, as for `State`.
        reset: Pass `["data"]` to resume on a different number of ranks. The position in the data is
            then lost, so samples may be repeated or skipped.

    Returns:
        The same trainer, modified in place.

    Raises:
        TypeError: `trainer` is not a supported trainer, or uses an unsupported Lightning strategy.
        ValueError: An option has an invalid value, or torchtitan is older than 0.3 or has its
            checkpoints switched off.
        RuntimeError: Lightning is older than 2.5, or a Hugging Face trainer with several ranks has
            joined no process group.
    """
    settings = Settings(None, 1, 1, overhead, hyperparameters, reset)
    if _is_of(trainer, "transformers.trainer"):
        from elastic_agent.runtime.frameworks.hugging_face import prepare
    elif _is_of(trainer, "lightning.pytorch") or _is_of(trainer, "pytorch_lightning"):
        from elastic_agent.runtime.frameworks.lightning import prepare
    elif _is_of(trainer, "torchtitan.trainer"):
        from elastic_agent.runtime.frameworks.torchtitan import prepare
    else:
        raise TypeError(
            "prepare_trainer() takes the Trainer of Hugging Face, Lightning or torchtitan, and "
            f"this is a {type(trainer).__name__}. For a loop of your own, use elastic_agent.State."
        )
    if trainer not in _prepared:
        prepare(trainer, settings)
        _prepared.add(trainer)
    return trainer


def _is_of(trainer: object, module: str) -> bool:
    return module in sys.modules and isinstance(trainer, sys.modules[module].Trainer)
