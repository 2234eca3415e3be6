"""The exception that has ended this worker's script, read while the interpreter shuts down."""

from __future__ import annotations

import functools
import sys
import traceback

# Of each part of a traceback, such as a frame or a message, and of the whole.
_LONGEST_PART = 4000
_LONGEST_TEXT = 16000


def traceback_text(*, is_exiting: bool) -> str:
    """Return "" while the script runs, and if it has ended in any other way."""
    # Debuggers and test runners set `last_value` too, and go on. Python waits for the threads that
    # are left as soon as the script has ended, and sets this private flag when it begins to.
    has_ended = is_exiting or getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", False)
    return _formatted() if has_ended and hasattr(sys, "last_value") else ""


def is_os_error() -> bool:
    """Whether that exception is an OSError, or has come of one."""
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
