"""What a preloaded import adds to `sys.path`, the warning filters and the log handlers.

A script may set those up before it imports torch, and the order matters. So a forked worker begins
without the additions, and gets them when the script reaches that import.
"""

from __future__ import annotations

import logging
import sys
import warnings

from .recorder import added_to

_LISTS = ((sys, "path"), (warnings, "filters"))


class Additions:
    def __init__(self) -> None:
        """Create this before the import, and call `note` after it."""
        self._before = [list(getattr(*place)) for place in _LISTS]
        self._handlers = _stream_handlers()

    def note(self) -> None:
        after = (getattr(*place) for place in _LISTS)
        self._added = list(map(added_to, self._before, after))
        self._handlers = _stream_handlers() - self._handlers

    def remove(self) -> None:
        for place, (front, back) in zip(_LISTS, self._added, strict=True):
            getattr(*place)[:] = [item for item in getattr(*place) if item not in (*front, *back)]

    def add(self) -> None:
        for place, (front, back) in zip(_LISTS, self._added, strict=True):
            rest = [item for item in getattr(*place) if item not in front]
            getattr(*place)[:] = [*front, *rest, *(item for item in back if item not in rest)]
        with warnings.catch_warnings():  # Invalidates the cached decisions of the old filters.
            pass
        for handler in self._handlers:
            handler.stream = sys.stderr


def _stream_handlers() -> set[logging.StreamHandler]:  # type: ignore[type-arg]
    """Return the handlers of named loggers that write to the original stderr."""
    loggers = logging.root.manager.loggerDict.values()
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return {handler for handler in handlers if vars(handler).get("stream") is sys.__stderr__}
