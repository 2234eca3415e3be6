"""Pure: turns a worker's raw output into lines that are readable, and safe to print."""

import re

from rendezvous.util.text import printable

_CURSOR_UP = "\x1b[A"  # tqdm returns from a nested bar with this
_MOVES = re.compile(r"(\n|\r|\x1b\[A)")
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")  # colours, mostly


def last_lines(output: str, count: int) -> list[str]:
    """A line that was redrawn, such as a progress bar, is given only in its last state."""
    lines, row, is_redrawn = [""], 0, False
    for piece in _MOVES.split(output):
        if piece == "\n":
            row, is_redrawn = row + 1, True
            if row == len(lines):
                lines.append("")
        elif piece == _CURSOR_UP:
            row = max(0, row - 1)
        elif piece == "\r":
            is_redrawn = True
        elif text := _ESCAPE_SEQUENCE.sub("", piece):
            lines[row] = text if is_redrawn else lines[row] + text
            is_redrawn = False
    while lines and not lines[-1].strip():
        lines.pop()
    return [printable(line.expandtabs().rstrip()) for line in lines[-count:]]
