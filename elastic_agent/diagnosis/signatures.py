"""Looks up lines of output in `signatures.txt`."""

import functools
import re
import sys
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

_XID = re.compile(r"NVRM: Xid \([^)]*\): ([0-9]{1,4})\b")
_HARMLESS_XID = re.compile(r"\bNonfatal\b| to 0x0 \(None\)")
_NO_ROW = sys.maxsize


class Finding(NamedTuple):
    label: str  # a class in signatures.txt
    line: str
    row: int = _NO_ROW  # of the signature that matched

    @property
    def has_signature(self) -> bool:
        return self.row != _NO_ROW

    @property
    def is_hardware(self) -> bool:
        return self.label in ("hardware", "widespread")

    @property
    def is_conclusive(self) -> bool:
        """Whether the line shows a hardware fault, even if the worker did not die of it.

        "No GPU is available" is not conclusive: programs print that, and carry on with the CPU.
        """
        return self.label == "hardware"

    @property
    def is_victim(self) -> bool:
        return self.label in ("victim", "timed_out")


@functools.cache
def table() -> list[tuple[str, str]]:
    """Each signature's class and fragment, in order of precedence."""
    text = (resources.files(__package__) / "signatures.txt").read_text("utf-8")
    rows = (line.partition(" ") for line in text.splitlines() if line and line[0] != "#")
    return [(label, fragment.strip()) for label, _, fragment in rows]


def find(lines: Sequence[str]) -> Finding | None:
    lowered = [line.lower() for line in lines]
    for row, (label, fragment) in enumerate(table()):
        parts = fragment.lower().split(" ... ")
        for line, candidate in zip(lines, lowered, strict=True):
            if label != "xid" and _has_in_order(candidate, parts):
                return Finding(label, line, row)
    return None


def _has_in_order(text: str, parts: Sequence[str]) -> bool:
    for part in parts:
        _, found, text = text.partition(part)
        if not found:
            return False
    return True


def find_xid(kernel_lines: Sequence[str]) -> Finding | None:
    fatal = {xid for label, numbers in table() if label == "xid" for xid in numbers.split()}
    for line in kernel_lines:
        if (match := _XID.search(line)) and match[1] in fatal and not _HARMLESS_XID.search(line):
            return Finding("hardware", line[match.start() :])
    return None
