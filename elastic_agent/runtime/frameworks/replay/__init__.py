"""Restores the position of any data loader, also in the middle of an epoch (a "pass").

`by_state` serves loaders that have `state_dict` and `load_state_dict`, and `by_reading` all others.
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
    """Wrap `loader` in the kind of `ResumableLoader` that suits it.

    Args:
        is_read_ahead: Whether a batch may have been fetched, and not trained on, at a save.
        is_last_fetch: Returns whether the next batch is the last one to be used of its pass.
    """
    # accelerate's wrapper has the two methods even if the loader inside it lacks them.
    if getattr(loader, "use_stateful_dataloader", is_stateful(loader)):
        return StatefulLoader(loader, is_read_ahead, is_last_fetch)
    return RereadLoader(loader)
