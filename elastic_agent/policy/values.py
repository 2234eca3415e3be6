"""Parses the many forms in which people write a policy's values, and prints the canonical one.

A file's scalars arrive here as the text that was typed, so YAML never guesses their type.
"""

import difflib
import math
import os
import re
import shlex
import signal
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import TypeVar

from elastic_agent.policy.mistakes import Mistake

T = TypeVar("T")

_UNITS = {
    name: Decimal(seconds)
    for names, seconds in (
        ("ms msec millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
    )
    for name in names.split()
}
_NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[-+]?[0-9]{1,2})?"
_TERM = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_LONGEST_DURATION = 10 * 365 * 86400
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """A scalar that had no quotes in the file, and so may not have been meant as text."""


def fold(name: str) -> str:
    """Normalize a name, so that `fail_job`, `FailJob` and `fail-job` are equal."""
    return re.sub(r"[-_\s]", "", _plain(name))


def _plain(text: str) -> str:
    """Lower the case, and replace full-width letters and unusual spaces with ASCII ones."""
    return unicodedata.normalize("NFKC", text).lower()


def shown(value: object) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if is_blank(value):
        return "nothing"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:56]}...'"


def is_blank(value: object) -> bool:
    return value is None or value == ""


def is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and fold(value) in words


def suggestion(word: str, known: Iterable[str]) -> str | None:
    names = {fold(name): name for name in known}
    close = difflib.get_close_matches(fold(word[:100]), names, n=1, cutoff=0.7)
    return f"Did you mean '{names[close[0]]}'?" if close else None


def _expected(what: str, value: object) -> Mistake:
    return Mistake(f"expected {what}, but found {shown(value)}.")


def _numeral(value: object) -> str:
    """Return the text of a possible number. Refuse a leading zero, which may mean octal."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    text = _plain(str(value)).strip().removeprefix("+")
    if re.fullmatch(r"0[0-9]+", text) and text.strip("0"):
        raise Mistake(f"{shown(value)} may be meant as octal. Write it without the leading zero.")
    return re.sub(r"(?<=[0-9])_(?=[0-9])", "", text)


def integer(value: object, least: int, expected: str) -> int:
    whole = re.fullmatch(r"([0-9]{1,9})(\.0*)?", _numeral(value))
    if not whole or int(whole[1]) < least:
        raise _expected(expected, value)
    return int(whole[1])


def ratio(value: object) -> float:
    text = _numeral(value)
    if not re.fullmatch(_NUMBER, text) or not 1 < float(text) < 1e6:
        raise _expected("a number above 1, such as 1.3", value)
    return float(text)


def boolean(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and fold(value) in _BOOLEANS:
        return _BOOLEANS[fold(value)]
    raise _expected("true or false", value)


def choice(value: object, choices: Iterable[str]) -> str:
    names = {fold(name): name for name in choices}
    if isinstance(value, str) and fold(value) in names:
        return names[fold(value)]
    mistake = _expected(f"one of {', '.join(names.values())}", value)
    hint = suggestion(value, names.values()) if isinstance(value, str) else None
    raise Mistake(f"{mistake} {hint}") if hint else mistake


def duration(value: object) -> float:
    """Parse `90`, `90s`, `1.5m`, `1h30m` or `never` into seconds."""
    if value == math.inf or is_word(value, "never", "unlimited"):
        return math.inf
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        value = round(value, 6)
    text = _numeral(value)
    if re.fullmatch(r"[0-9]+(:[0-9]+)+", text):
        raise Mistake(f"{shown(value)} has no units. Write it like 1m30s or 1h30m.")
    if re.fullmatch(_NUMBER, text):
        text += "s"
    terms = _TERM.findall(text) if len(text) <= 100 else []
    units = {_UNITS[unit] for _, unit in terms if unit in _UNITS}
    if not terms or len(units) < len(terms) or _TERM.sub("", text):
        raise _expected("a duration such as 90s, 1.5m, 1h30m or never", value)
    seconds = float(sum(Decimal(number) * _UNITS[unit] for number, unit in terms))
    if seconds > _LONGEST_DURATION:
        raise Mistake(f"{shown(value)} is more than ten years. For no limit, write never.")
    return round(seconds, 6)


def duration_text(seconds: float) -> str:
    """The inverse of `duration`."""
    if seconds == math.inf:
        return "never"
    if seconds < 60 or seconds % 1:
        return f"{seconds:.6f}".rstrip("0").removesuffix(".") + "s"
    hours, rest = divmod(int(seconds), 3600)
    parts = zip((hours, *divmod(rest, 60)), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def exit_code(value: object) -> int:
    text = _numeral(value)
    if text == "0":
        raise Mistake("exit code 0 is success, which no rule sees. Use codes from 1 to 255.")
    if re.fullmatch(r"-[1-9][0-9]?", text):
        raise Mistake(f"{text} is how Python shows a signal. Write 'signals: [{text[1:]}]'.")
    expected = "an exit code from 1 to 255"
    code = integer(value, 1, expected)
    if code > 255:
        raise _expected(expected, value)
    return code


def signal_number(value: object) -> int:
    """Parse `SIGSEGV`, `segv` or `11`."""
    text = _numeral(int(value) if isinstance(value, signal.Signals) else value)
    name = "SIG" + fold(text).upper().removeprefix("SIG")
    if name in signal.Signals.__members__ and not text.startswith("-"):
        return signal.Signals[name].value
    number = int(text) if re.fullmatch(r"[0-9]{1,3}", text) else 0
    if 1 <= number <= 64:
        return number
    mistake = _expected("a signal such as SIGSEGV, SEGV or 11", value)
    if 128 < number <= 128 + 64:
        raise Mistake(f"{mistake} That is the exit code for signal {number - 128}.")
    hint = suggestion(name, signal.Signals.__members__) if text.isalpha() else None
    raise Mistake(f"{mistake} {hint}") if hint else mistake


def signal_text(number: int) -> str | int:
    return signal.Signals(number).name if number in set(signal.Signals) else number


def listed(value: object) -> list[object]:
    """Return the value as a list. A single value may be written in place of a list."""
    if is_blank(value):
        return []
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]


def each(value: object, read: Callable[[object], T]) -> list[T]:
    items = []
    for index, item in enumerate(listed(value)):
        try:
            items.append(read(item))
        except Mistake as mistake:
            raise Mistake(str(mistake), index) from None
    return items


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise Mistake(f"expected text, but found {shown(value)}. Put it in single quotes.")
    result = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if re.search("[\0\ud800-\udfff]", result):
        raise Mistake(f"{shown(value)} has a character that is not text. Remove it.")
    return result


def argv(value: object) -> tuple[str, ...]:
    if isinstance(value, bool) or (
        isinstance(value, Unquoted) and is_word(value, *_BOOLEANS, "none", "never", "auto")
    ):
        raise Mistake(
            f"expected a program and its arguments, but found {shown(value)}. "
            f"For no command, write []. To run a program of that name, write [{value}]."
        )
    words = each(value, text)
    if words and not words[0].strip():
        raise Mistake("the program's name is empty. For no command, write [].", 0)
    if len(words) == 1 and len(words[0].split()) > 1 and not os.path.isfile(words[0]):
        raise Mistake(
            f"{shown(words[0])} is not a file, and no shell splits it into words. "
            f"Write a list: {_as_list(words[0])}."
        )
    return tuple(words)


def _as_list(command: str) -> str:
    if len(command) > 200 or re.search(r"[|&;<>$`*\\\n]", command):
        return "[sh, -c, 'COMMAND']"
    try:
        return str(shlex.split(command))
    except ValueError:
        return "[PROGRAM, ARGUMENT, ...]"
