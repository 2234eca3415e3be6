"""Ends a restarted trainer before it deletes or overwrites the checkpoints of an earlier round.

A trainer that does not resume is unaware of those checkpoints. Hugging Face's trainer saves over
them, and its `save_total_limit` deletes the oldest by time, whatever their steps. Lightning picks
new file names, unless `enable_version_counter` is off.

The check runs when training begins, and skips a trainer that `prepare_trainer` resumes.
"""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False  # every worker imports this, and not every worker imports `typing`
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn

# The agent's diagnosis knows the error by this name, and does not restart the job.
ERROR = "CheckpointsAtRiskError"

# The round and folder of each training so far. One process may run in several rounds.
_trainings: set[tuple[str, str]] = set()


def install() -> None:
    after_import = __import__("_resilient_import_hook").after_import
    guard = functools.partial(_guard, "on_train_begin", hugging_face_risk)
    after_import("transformers.trainer_callback", "CallbackHandler", guard)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        guard = functools.partial(_guard, "on_train_start", lightning_risk)
        after_import(f"{package}.callbacks.model_checkpoint", "ModelCheckpoint", guard)


def hugging_face_risk(handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> str:
    """Say what this training would destroy, or return "" if it may go on."""
    folder, step = args.output_dir, state.global_step
    if args.save_strategy == "no" or state.is_hyper_param_search:
        return ""
    if not _follows_a_restart(folder) or _is_prepared(handler.callbacks):
        return ""
    newest = max(_whole_checkpoint_steps(folder), default=0)
    if step:
        # A script may skip the last checkpoint on purpose, and its next save then replaces it.
        per_epoch = -(-state.max_steps // max(1, state.num_train_epochs))
        interval = state.save_steps if args.save_strategy == "steps" else per_epoch
        if not args.save_total_limit or newest <= step + interval:
            return ""
    if not newest:
        return ""
    harm = "delete" if args.save_total_limit else "overwrite"
    path = os.path.join(folder, f"checkpoint-{newest}")
    return f"the restarted trainer begins at step {step}, and would {harm} {path}"


def lightning_risk(callback: Any, trainer: Any, *_: Any, **__: Any) -> str:
    """Say what this `ModelCheckpoint` would destroy, or return "" if it may go on."""
    saves = (callback.save_top_k or callback.save_last) and not trainer.fast_dev_run
    if not saves or callback._enable_version_counter:
        return ""
    if not _follows_a_restart(str(callback.dirpath)) or _is_prepared(trainer.callbacks):
        return ""
    if trainer.global_step or not callback._fs.exists(callback.dirpath):
        return ""
    paths = callback._fs.ls(callback.dirpath, detail=False)
    if not any(path.endswith(callback.FILE_EXTENSION) for path in paths):
        return ""
    return (
        "the restarted trainer begins at step 0, and would overwrite the checkpoints in "
        f"{callback.dirpath}"
    )


def _guard(method: str, find_risk: Callable[..., str], owner: Any) -> Any:
    original = getattr(owner, method, None)
    if original is None:
        return owner

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            risk = find_risk(*args, **kwargs)
        except FileNotFoundError:  # The folder has not been made yet.
            risk = ""
        except (AttributeError, TypeError) as error:  # The framework has changed.
            notice = __import__("_resilient_notice").notice
            notice(f"warning: cannot check the checkpoints: {error}")
            risk = ""
        if risk:
            _exit_with(risk)
        return original(*args, **kwargs)

    setattr(owner, method, checked)
    return owner


def _follows_a_restart(folder: str) -> bool:
    """Whether this is the first training in `folder` since a restart or a requeue.

    A later training is not checked: it would find the first one's checkpoints without a fault too.
    """
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    training = restarts, os.path.abspath(folder)
    is_first = training not in _trainings
    _trainings.add(training)
    return is_first and (restarts != "0" or os.environ.get("SLURM_RESTART_COUNT", "0") != "0")


def _is_prepared(callbacks: Iterable[object]) -> bool:
    return any(type(callback).__module__.startswith("elastic_agent.") for callback in callbacks)


def _whole_checkpoint_steps(folder: str) -> list[int]:
    """List the complete checkpoints: those with `trainer_state.json`, which is written last."""
    names = (name.partition("checkpoint-") for name in os.listdir(folder))
    return [
        int(step)
        for before, prefix, step in names
        if not before
        and step.isdecimal()
        and os.path.exists(os.path.join(folder, prefix + step, "trainer_state.json"))
    ]


def _exit_with(risk: str) -> NoReturn:
    """Print a traceback and exit. If we raised, a handler might save the untrained model."""
    import traceback

    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    stack = "".join(traceback.format_stack(sys._getframe(1)))
    text = f"\nTraceback (most recent call last):\n{stack}{ERROR}: {risk}\n"
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(text.encode(errors="replace"))
    os._exit(1)
