"""Brings any data loader back to the middle of an epoch.

- `wrap` chooses one of the two kinds of `loader.ResumableLoader`.
- `by_state` is for a loader that has `state_dict` and `load_state_dict`.
- `by_reading` is for any other. It begins the epoch again, with the random generators as they were
  then, passes over the batches that are done, and compares the last few with their first run.
- `draws` logs the generators that the training process draws from while it fetches batches.
- `workers` skips batches without loading them, and carries over the worker processes' generators.
- `samples` tells one batch from another.
"""

from collections.abc import Callable
from typing import Any

from elastic_agent.runtime.frameworks.replay.by_reading import RereadLoader
from elastic_agent.runtime.frameworks.replay.by_state import StatefulLoader
from elastic_agent.runtime.frameworks.replay.loader import ResumableLoader
from elastic_agent.runtime.state.stateful import is_stateful


def resumable(
    loader: Any, *, is_read_ahead: bool = False, is_last_fetch: Callable[[], bool] = bool
) -> ResumableLoader:
    """
    Args:
        is_read_ahead: Whether a batch may have been fetched, and not trained on, at a save.
        is_last_fetch: Says whether the next batch is the last that the training takes of its pass.
    """
    # accelerate's wrapper has the two methods even if the loader inside it lacks them.
    if getattr(loader, "use_stateful_dataloader", is_stateful(loader)):
        return StatefulLoader(loader, is_read_ahead, is_last_fetch)
    return RereadLoader(loader)
