"""`elastic_agent.prepare_trainer`."""

import sys
import weakref
from typing import TypeVar

from elastic_agent.runtime.state.settings import check_overhead

T = TypeVar("T")

_prepared: weakref.WeakSet[object] = weakref.WeakSet()


def prepare_trainer(trainer: T, *, overhead: float | None = 0.02) -> T:
    """Have a Hugging Face, Lightning or torchtitan `Trainer` resume by itself, and return it.

    Call it on every rank, before `train` or `fit`. Those then go on from the newest whole state,
    in the agents' memory or among the trainer's own checkpoints, which are saved as before. Under
    another launcher only the checkpoints remain.

    Args:
        overhead: The share of the training's time that snapshots may take, as for `State`.
    """
    check_overhead(overhead)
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
        prepare(trainer, overhead)
        _prepared.add(trainer)
    return trainer


def _is_of(trainer: object, module: str) -> bool:
    return module in sys.modules and isinstance(trainer, sys.modules[module].Trainer)
