"""Chooses how a data loader is to find its place again."""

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
