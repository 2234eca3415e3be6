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
    """Format a length of time, such as "2.35 s" or "2 min 11 s". The dashboard does the same."""
    if seconds == math.inf:
        return "unlimited time"
    digits = 3 if seconds < 0.01 else 2 if seconds < 10 else 1
    if (rounded := round(seconds, digits)) < 60:
        return f"{rounded:g} s"
    # Round before choosing the units, so that 3599.7 s is "1 h" and not "60 min".
    if (total := round(seconds)) < 3600:
        return _in_two_units(total, "min", "s")
    return _in_two_units(round(seconds / 60), "h", "min")


def _in_two_units(total: int, large_unit: str, small_unit: str) -> str:
    large, small = divmod(total, 60)
    return f"{large} {large_unit} {small} {small_unit}" if small else f"{large} {large_unit}"


def percent(share: float) -> str:
    """Format a share between 0 and 1. Only none is "0.0%", and only all is "100.0%"."""
    text = f"{share:.1%}"
    if text == "0.0%" and share > 0:
        return "<0.1%"
    if text == "100.0%" and share < 1:
        return ">99.9%"
    return text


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
