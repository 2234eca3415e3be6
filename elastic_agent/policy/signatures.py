"""Looks up lines of output in `signatures.txt`."""

import functools
import re
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

_XID = re.compile(r"NVRM: Xid \([^)]*\): ([0-9]{1,4})\b")


class Finding(NamedTuple):
    label: str  # a class in signatures.txt
    line: str

    @property
    def is_hardware(self) -> bool:
        return self.label in ("hardware", "widespread")

    @property
    def is_victim(self) -> bool:
        return self.label in ("victim", "timed_out")


@functools.cache
def table() -> list[tuple[str, str]]:
    """Each signature's class and fragment, in order of precedence."""
    text = (resources.files("elastic_agent.policy") / "signatures.txt").read_text("utf-8")
    rows = (line.partition(" ") for line in text.splitlines() if line and line[0] != "#")
    return [(label, fragment.strip()) for label, _, fragment in rows]


def find(lines: Sequence[str]) -> Finding | None:
    lowered = [line.lower() for line in lines]
    for label, fragment in table():
        wanted = fragment.lower()
        for line, candidate in zip(lines, lowered, strict=True):
            if wanted in candidate and label != "xid":
                return Finding(label, line)
    return None


def find_xid(kernel_lines: Sequence[str]) -> Finding | None:
    fatal = {xid for label, numbers in table() if label == "xid" for xid in numbers.split()}
    for line in kernel_lines:
        if (match := _XID.search(line)) and match[1] in fatal:
            return Finding("hardware", line[match.start() :])
    return None
