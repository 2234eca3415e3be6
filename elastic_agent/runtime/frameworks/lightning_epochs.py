"""Has Lightning go on at the right batch when it resumes in the middle of an epoch.

That is rare with its own checkpoints, and is the rule with snapshots.
"""

import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader


def has_more_to_do(trainer: Any, batch_index: int) -> bool:
    """Whether a validation or an epoch's end follows, which a resumption from here leaves out."""
    if trainer.is_last_batch or trainer.global_step == trainer.max_steps or trainer.should_stop:
        return True
    if trainer.check_val_every_n_epoch is None:
        batch_index = trainer.fit_loop.total_batch_idx
    every = trainer.val_check_batch
    return bool(every and (batch_index + 1) % every == 0)


def begin_next_epoch(trainer: Any) -> None:
    """Mend two ways in which Lightning resumes at an epoch's end. Call it from `on_train_start`."""
    loop = trainer.fit_loop
    epochs = loop.epoch_progress.current
    if loop.restarted_mid_epoch and epochs.started == epochs.processed:
        # It would not count the next epoch as begun, and a second resumption would repeat that.
        loop.reset_restart_stage()
    elif loop.restarted_on_epoch_end:
        # With max_steps, it would keep the count of batches, and end the next epoch after one.
        loop.epoch_progress.increment_completed()
        for part in (loop, loop.epoch_loop):
            part.on_iteration_done()


def skip_done_batches(trainer: Any, process: Callable[[Any], Any], loader: Any) -> Any:
    """In place of `Strategy.process_dataloader`. A loader with no state would start at its top."""
    loader, loop = process(loader), trainer.fit_loop
    is_plain = type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler
    if not (is_plain and trainer.training):
        return loader
    batches, sampler = loop.batch_idx + 1, loader.batch_sampler.sampler
    if hasattr(sampler, "set_epoch"):  # Lightning does so only after the workers have prefetched.
        epochs = loop.epoch_progress.current
        sampler.set_epoch(epochs.started if trainer.is_last_batch else epochs.processed)
    if loop.restarting and batches and not trainer.is_last_batch:
        loader.batch_sampler.sampler = _Skipping(sampler, batches * loader.batch_size)
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
    return loader


class _Skipping:
    """A sampler whose first pass leaves out some indices, so that their data is never loaded."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        return islice(self._sampler, count, None)

    def __len__(self) -> int:
        return len(self._sampler)
