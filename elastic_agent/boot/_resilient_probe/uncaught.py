"""The exception that has ended this worker's script, read while the interpreter shuts down."""

from __future__ import annotations

import functools
import sys
import traceback

# Limits on each part of a traceback, such as a frame or a message, and on the whole.
_LONGEST_PART = 4000
_LONGEST_TEXT = 16000


def traceback_text(*, is_exiting: bool) -> str:
    """Return the traceback, or "" if the script still runs or has ended without an exception."""
    # Debuggers and test runners also set `last_value`, and continue. So check the private flag that
    # Python sets once the script has ended, when it begins to wait for the remaining threads.
    has_ended = is_exiting or getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", False)
    return _formatted() if has_ended and hasattr(sys, "last_value") else ""


def is_os_error() -> bool:
    """Whether the uncaught exception is an OSError, or was caused by one."""
    error, seen = getattr(sys, "last_value", None), set()
    while error is not None and not isinstance(error, OSError) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return isinstance(error, OSError)


@functools.cache
def _formatted() -> str:
    parts = traceback.format_exception(sys.last_type, sys.last_value, sys.last_traceback)
    text = "".join(_shortened(part, _LONGEST_PART) for part in parts)
    return _shortened(text, _LONGEST_TEXT).encode(errors="replace").decode()


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
