"""Pure: parses a worker's stacks, in the probe's format or in faulthandler's."""

import re
from dataclasses import dataclass, field, replace

from rendezvous.util.text import printable

_TITLE = re.compile(r"\S.* \(most recent call (?:first|last)\):")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?|None),? in (.*)')
_REPEATS = re.compile(r"  \[Previous line repeated (\d{1,9}) more times?\]")
# torch.fx numbers the code that it generates, and Inductor names its files by a hash that depends
# on the device.
_GENERATED_PART = re.compile(r"(?<=^<eval_with_key>).*|^[a-z0-9]{40,}(?=\.py$)")
_PROBE = "/_resilient_probe/"


@dataclass(frozen=True)
class Frame:
    """Frames are equal if they are the same place in the code, wherever a node keeps the file."""

    file_name: str
    line: int
    function: str
    path: str = field(compare=False)
    code: str = field(default="", compare=False)
    repeats: int = field(default=0, compare=False)  # further calls of a recursion


Stack = tuple[Frame, ...]  # the most recent call is last


def parse_threads(text: str) -> tuple[Stack, list[Stack]]:
    """Return the stacks of the main thread and of the others. The text has the main one last."""
    threads: list[list[Frame]] = [[]]
    # A text that was cut may have lost its only title, which is why the frames tell the order.
    is_reversed = False
    for line in text.split("\n"):
        frames = threads[-1]
        if found := _FRAME.fullmatch(line):
            frames.append(_frame(*found.groups()))
            is_reversed = line[found.end(2)] != ","
        elif _TITLE.fullmatch(line):
            threads.append([])
        elif frames and (found := _REPEATS.fullmatch(line)):
            frames[-1] = replace(frames[-1], repeats=int(found[1]))
        elif frames and line.startswith("    ") and not frames[-1].code:
            frames[-1] = replace(frames[-1], code=printable(line.strip()))
    *others, main = (tuple(frames[::-1] if is_reversed else frames) for frames in threads)
    return main, [stack for stack in others if stack and _PROBE not in stack[0].path]


def _frame(path: str, line: str, function: str) -> Frame:
    path = printable(path)
    name = _GENERATED_PART.sub("", path.rpartition("/")[2])
    return Frame(name, int(line) if line.isdecimal() else 0, printable(function), path)
