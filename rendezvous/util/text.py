"""Formats names, numbers and untrusted text for messages."""

import math
import signal
from collections.abc import Sequence


def printable(text: str) -> str:
    """Return `text` as one line, with control characters escaped for a terminal's safety."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def duration(seconds: float) -> str:
    if seconds == math.inf:
        return "unlimited time"
    if seconds < 10:
        return f"{round(seconds, 2):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def abridged(items: Sequence[object], most: int = 4) -> str:
    """List the first few items, so that a message is as short for 2,000 seats as for 4."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shortened(text: str, most: int, gap: str = "\n[...]\n") -> str:
    """Cut the middle out, to leave `most` bytes. The start and end of an error say the most."""
    data = text.encode()
    if len(data) <= most:
        return text
    head = (most - len(gap)) // 3
    tail = most - len(gap) - head
    return data[:head].decode(errors="ignore") + gap + data[-tail:].decode(errors="ignore")
