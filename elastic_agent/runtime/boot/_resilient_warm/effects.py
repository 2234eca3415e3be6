"""What an import does to the parts of the interpreter that a script sets up too.

Those are logging, warnings, the standard streams and `sys.path`. It matters whether the script or
the import comes first, and in the fork server the import always does. So the server notes what each
has done, a worker begins without any of it, and it is done again when the script comes to that
import.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from contextlib import contextmanager

from .recorder import STREAMS, additions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator
    from typing import Any

_ATTRIBUTES: list[tuple[object, str]] = [
    *((sys, name) for name in STREAMS),
    *((warnings, name) for name in ("showwarning", "formatwarning")),
]
_LISTS: list[tuple[object, str]] = [
    (sys, "path"),
    (warnings, "filters"),
    (logging.root, "handlers"),
]
# What these read of the root logger is for one message, and does not outlast the import.
_LOGGING_CALLS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "log")


class Snapshot:
    def __init__(self) -> None:
        self.attributes = {place: getattr(*place) for place in _ATTRIBUTES}
        self.lists = {place: list(getattr(*place)) for place in _LISTS}
        loggers = (logging.root, *logging.root.manager.loggerDict.values())
        self.levels = {one: one.level for one in loggers if isinstance(one, logging.Logger)}


class Effects:
    """Those of one import, with all that it has imported in turn."""

    def __init__(self) -> None:
        self.reads_logging = False
        self.streams: dict[str, _LaterStream] = {}
        self._before = Snapshot()
        self._attributes: dict[tuple[object, str], object] = {}
        self._added: dict[tuple[object, str], tuple[list[Any], list[Any]]] = {}
        self._levels: dict[logging.Logger, int] = {}
        self._new_loggers: list[logging.Logger] = []

    @contextmanager
    def noted(self, replaced: Collection[str], on_logging: Callable[[], None]) -> Iterator[None]:
        """Import within this. By that time the script has `replaced` these streams."""
        before = self._before
        for name in replaced:
            self.streams[name] = _LaterStream(name, getattr(sys, name))
            setattr(sys, name, self.streams[name])
        plain = type(logging.root)
        logging.root.__class__ = self._watching(plain, on_logging)
        try:
            yield
        finally:
            logging.root.__class__ = plain
            for name, stream in self.streams.items():
                if getattr(sys, name) is stream:
                    setattr(sys, name, before.attributes[sys, name])
        after = Snapshot()
        self._attributes = {
            p: v for p, v in after.attributes.items() if v is not before.attributes[p]
        }
        self._added = {
            place: additions(before.lists[place], after.lists[place]) for place in _LISTS
        }
        self._new_loggers = [logger for logger in after.levels if logger not in before.levels]
        self._levels = {
            logger: level
            for logger, level in after.levels.items()
            if level != before.levels.get(logger, logging.NOTSET)
        }

    def undo(self) -> None:
        """Call it for the last import first."""
        for place in self._attributes:
            setattr(*place, self._before.attributes[place])
        for place, (front, back) in self._added.items():
            getattr(*place)[:] = [item for item in getattr(*place) if item not in (*front, *back)]
        for logger in self._levels:
            logger.setLevel(self._before.levels.get(logger, logging.NOTSET))
        _announce_filters()

    def redo(self) -> None:
        for name, stream in self.streams.items():
            stream.bind(even_if_unchanged=(sys, name) in self._attributes)
        for place, value in self._attributes.items():
            setattr(*place, value)
        for place, (front, back) in self._added.items():
            rest = [item for item in getattr(*place) if item not in front]
            getattr(*place)[:] = [*front, *rest, *(item for item in back if item not in rest)]
        for logger, level in self._levels.items():
            logger.setLevel(level)
        for logger in self._new_loggers:
            logger.disabled = False  # `logging.config` disables those that exist by then.
        _announce_filters()

    def _watching(self, plain: Any, on_logging: Callable[[], None]) -> Any:
        def getattribute(root: Any, name: str) -> Any:
            if name in ("handlers", "level") and not _is_logging_a_message():
                self.reads_logging = True
                on_logging()
            return plain.__getattribute__(root, name)

        return type(plain.__name__, (plain,), {"__getattribute__": getattribute})


class _LaterStream:
    """Stands for the stream that the script will have put in place when it comes to the import."""

    def __init__(self, name: str, original: Any) -> None:
        vars(self).update(_name=name, _original=original, _bound=None, _server=os.getpid())

    def bind(self, *, even_if_unchanged: bool) -> None:
        """An import that torch makes late is done again early, before the script's own change."""
        present = getattr(sys, self._name)
        if even_if_unchanged or present is not self._original:
            vars(self)["_bound"] = present

    def _target(self) -> Any:
        if self._bound is not None:
            return self._bound
        # In the server, what is in `sys` is this object itself, or a module's wrapper around it.
        return self._original if os.getpid() == self._server else getattr(sys, self._name)

    # A module may keep these two methods themselves.
    def write(self, text: str) -> Any:
        return self._target().write(text)

    def flush(self) -> None:
        self._target().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target(), name, value)


def _is_logging_a_message() -> bool:
    frame, names = sys._getframe(2), []
    while frame.f_back and frame.f_globals.get("__name__") == "logging":
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    # `logging.info` calls `basicConfig` if the root logger has no handler.
    return bool(names) and names[-1] in _LOGGING_CALLS and "basicConfig" not in names


def _announce_filters() -> None:
    """Python remembers what its filters have decided, until it is told that they have changed."""
    with warnings.catch_warnings():
        pass
