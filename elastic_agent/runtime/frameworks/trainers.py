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
    """Make a Hugging Face, Lightning or torchtitan `Trainer` resume by itself, and return it.

    Call this on every rank, before `train` or `fit`. Training then resumes from the newest intact
    state: a snapshot in the agents' memory, or one of the trainer's own checkpoints, which it saves
    as before. Under another launcher, only the checkpoints are used.

    Args:
        overhead, hyperparameters: As for `State`.
        reset: `["data"]` allows a different number of ranks to resume, losing the data position.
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
