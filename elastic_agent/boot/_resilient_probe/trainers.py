"""Reads how far a framework's trainer has come, from the main thread's stack."""

from __future__ import annotations

from .worker_handle import handle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def position(frame: FrameType | None) -> tuple[int, bool] | None:
    """Return the trainer's step, and whether it or an earlier one has resumed from a checkpoint.

    Only the locals of `train` or `fit` are read, not those of their inner loops: Python keeps a
    copy of the locals that are read, which would keep a batch alive.
    """
    while frame:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("transformers.trainer", "train"):
            names = frame.f_locals
            checkpoint = names["resume_from_checkpoint"]
            return int(names["self"].state.global_step), handle.has_resumed or bool(checkpoint)
        if module in _LIGHTNING and function == "fit":
            trainer = frame.f_locals["self"]
            return int(trainer.global_step), handle.has_resumed or bool(trainer.ckpt_path)
        frame = frame.f_back
    return None
