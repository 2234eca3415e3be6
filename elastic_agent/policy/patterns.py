"""The regular expressions in users' rules, which may be wrong or slow."""

import hashlib
import logging
import math
import re
from collections.abc import Set

from elastic_agent.policy import values
from elastic_agent.policy.mistakes import Mistake

log = logging.getLogger(__name__)

BUDGET = 0.5  # seconds, for all the patterns together
_LONGEST = 4096
_MOST_REPEATS = 100_000


def checked(value: object) -> str:
    import regex

    # A block scalar (`stderr: |`) ends in a line break that nobody means to match.
    pattern = values.text(value).rstrip("\n") if value is not None else ""
    if not pattern:
        raise Mistake("the pattern is empty, so it would match anything. Write one, or remove it.")
    if "\b" in pattern:
        raise Mistake(r"in double quotes, \b is a backspace. Put the pattern in single quotes.")
    # Limit the pattern's size: compiling has no timeout, and unrolls counted repeats, nested ones
    # too.
    repeats = math.prod(int(count) or 1 for count in re.findall(r"\)\{([0-9]{1,12})", pattern))
    widest = max(map(int, re.findall(r"(?<!\))\{([0-9]{1,12})", pattern)), default=1)
    if len(pattern) > _LONGEST or repeats * max(widest, 1) > _MOST_REPEATS:
        raise Mistake("the pattern is too large. Shorten it, or write + for a counted repeat.")
    try:
        regex.compile(pattern, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise Mistake(
            f"{values.shown(pattern)} is not a regular expression ({error}). "
            "Put a backslash before a character that stands for itself."
        ) from None
    return pattern


def identify(pattern: str) -> str:
    """Return the short id under which a match of the pattern is reported to the arbiter."""
    return hashlib.sha256(pattern.encode()).hexdigest()[:8]


def matching(patterns: Set[str], text: str) -> tuple[str, ...]:
    """Return the ids of the patterns found in `text`. Each gets an equal share of `BUDGET`."""
    if not patterns:
        return ()
    import regex

    found = []
    for pattern in sorted(patterns):
        compiled = regex.compile(pattern, regex.MULTILINE)
        try:
            if compiled.search(text, timeout=BUDGET / len(patterns), concurrent=True):
                found.append(identify(pattern))
        except TimeoutError:
            log.warning(
                "the restart policy's pattern %s is too slow, and counts as no match. "
                "Avoid a repeat inside a repeat.",
                values.shown(pattern),
            )
    return tuple(found)
